"""What a conversion cost and gained, measured on the held-out rows."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from mla_moe.hub_upload.fitting.attend import fast_dtype
from mla_moe.hub_upload.fitting.layer_fit import States
from mla_moe.hub_upload.fitting.rows import SHORT_ROW, Rows, rows_of_length
from mla_moe.hub_upload.fitting.teacher import Teacher, normed
from mla_moe.modeling.kernels.matmul import matmul

_TOKENS_AT_ONCE = 256
_MOST_EXTRA_KL = math.log(1.1)  # over that of short rows: about a tenth more perplexity


class Quality(NamedTuple):
    source_perplexity: float
    perplexity: float
    kl: float  # of the result from the source, in nats a token


@dataclass(frozen=True)
class Report:
    """Each pair is the source's figure and the result's."""

    cached_values: tuple[int, int]
    weight_bytes: tuple[int, int]
    context: tuple[int, int]
    held_out: dict[str, Quality]

    def __str__(self) -> str:
        rows = [
            ("", "Before", "After"),
            ("Cached values a token and layer", *(f"{count:,}" for count in self.cached_values)),
            ("Size, MB", *(f"{size / 1e6:,.1f}" for size in self.weight_bytes)),
            ("Context limit", *(f"{length:,}" for length in self.context)),
        ]
        for name, (before, after, kl) in self.held_out.items():
            rows += [(f"Perplexity, {name}", f"{before:.2f}", f"{after:.2f}"), (f"KL, {name}", "0", f"{kl:.4f}")]
        width = max(len(row[0]) for row in rows)
        return "\n".join(f"{name:<{width}} {before:>10} {after:>10}" for name, before, after in rows)


def measure(teacher: Teacher, states: States, rows: Rows, context: int) -> tuple[dict[str, Quality], int]:
    """The quality of each kind of held-out row, from the last layer's states, and the context that holds up."""
    head = teacher.tensor(teacher.head_name).to(fast_dtype(teacher.device))
    gain = teacher.tensor("norm.weight").float() * teacher.scales.logits

    def scores(source: Tensor, result: Tensor, targets: Tensor) -> Tensor:  # [tokens, 3]: both losses, and the KL
        before, after = (
            matmul(normed(hidden, gain, teacher.config.rms_norm_eps).to(head.dtype), head).float().log_softmax(-1)
            for hidden in (source, result)
        )
        losses = (F.nll_loss(each, targets, reduction="none") for each in (before, after))
        return torch.stack([*losses, F.kl_div(after, before, reduction="none", log_target=True).sum(1)], 1)

    def row_scores(ids: list[int], source: Tensor, result: Tensor) -> Tensor:
        columns = source[:-1], result[:-1], torch.tensor(ids[1:], device=head.device)
        return torch.cat(list(map(scores, *(column.split(_TOKENS_AT_ONCE) for column in columns))))

    pairs = zip(*(each.split(states.lengths)[states.fitted :] for each in (states.source, states.result)), strict=True)
    scored = {name: [row_scores(ids, *next(pairs)) for ids in group] for name, group in rows.held_out.items()}
    means = {name: torch.cat(group).mean(0).tolist() for name, group in scored.items()}
    qualities = {name: Quality(math.exp(before), math.exp(after), kl) for name, (before, after, kl) in means.items()}
    return qualities, context_limit(scored[rows_of_length(context)][0][:, 2])


def context_limit(kl: Tensor) -> int:
    """From the KL at each position: the length, halved until its second half is nearly as good as its start."""
    length, most = len(kl) + 1, kl[:SHORT_ROW].mean() + _MOST_EXTRA_KL
    while length > SHORT_ROW and kl[length // 2 : length].mean() > most:
        length = max(SHORT_ROW, length // 2)
    return length
