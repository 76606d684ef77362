"""Shares of right outcomes, and gains in them, with 95% confidence intervals."""

import math
from collections.abc import Sequence
from statistics import NormalDist, fmean, stdev

_Z = NormalDist().inv_cdf(0.975)

Estimate = tuple[float, float, float]  # the value, and its interval's ends


def share(outcomes: Sequence[bool]) -> Estimate:
    """Wilson's score interval, which also holds near 0 and 1."""
    count, mean = len(outcomes), sum(outcomes) / len(outcomes)
    weight = _Z**2 / count
    centre = (mean + weight / 2) / (1 + weight)
    radius = math.sqrt(weight * mean * (1 - mean) + weight**2 / 4) / (1 + weight)
    return mean, max(centre - radius, 0), centre + radius


def gain(before: Sequence[bool], after: Sequence[bool]) -> Estimate:
    """Newcombe's interval. It takes the two as independent, so it is too wide where they fail on the same problems."""
    (old, old_low, old_high), (new, new_low, new_high) = share(before), share(after)
    change = new - old
    return (
        change,
        change - math.hypot(new - new_low, old_high - old),
        change + math.hypot(new_high - new, old - old_low),
    )


def paired_gain(before: Sequence[bool], after: Sequence[bool]) -> Estimate:
    """Over the same problems, pair by pair. It is the normal approximation, so it needs many that change."""
    changes = [new - old for old, new in zip(before, after, strict=True)]
    change, margin = fmean(changes), _Z * stdev(changes) / math.sqrt(len(changes))
    return change, change - margin, change + margin


def cells(estimate: Estimate) -> list[str]:
    value, low, high = estimate
    return [f"{value:.1%}", f"{low:.1%} to {high:.1%}"]
