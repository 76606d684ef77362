"""Samples a batch's tokens on its device. Each choice has its own random generator, so batching does not affect it."""

from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np
import torch
import transformers as hf
from llguidance import LLMatcher
from torch import Tensor

from mla_moe.modeling.generation.sampler import NO_TOKEN, draw, faster
from mla_moe.modeling.kernels.cross_entropy import top_tokens
from mla_moe.modeling.kernels.transfers import to_device
from mla_moe.serving.messages import EngineRequest, Logprobs

_GREEDY_BELOW = 1e-5  # a lower temperature would overflow the scores
_MINUS_INFINITY = np.float32(-np.inf).view(np.uint32)
_LEAST_LOGPROB = -9999.0  # JSON has no infinity


def logprobs_of(logits: Tensor, tokens: Sequence[int], top: int) -> list[Logprobs]:
    """For each row of `logits`, the log-probabilities of its token and of the `top` likeliest."""
    logprobs = logits.float().log_softmax(1).clamp(min=_LEAST_LOGPROB)
    likeliest = logprobs.topk(min(top, logprobs.shape[1])).indices
    wanted = torch.cat([to_device(tokens, logits.device)[:, None], likeliest], 1)
    rows = zip(wanted.tolist(), logprobs.gather(1, wanted).tolist(), strict=True)
    return [list(zip(*row, strict=True)) for row in rows]


class Sampler:
    """The sampling state of choice number `index` of `request`: its generator, warpers, counts and `matcher`."""

    def __init__(self, request: EngineRequest, index: int, matcher: LLMatcher | None = None) -> None:
        self.matcher = None if matcher is None else matcher.deep_copy()
        self.settings = settings = request.sampling
        self.prompt, self.ends, self.counts = request.prompt, request.ends, Counter[int]()
        self.random = np.random.default_rng([settings.seed % 2**64, index])
        self.is_greedy = settings.temperature < _GREEDY_BELOW
        warpers = (
            (hf.TemperatureLogitsWarper, settings.temperature, 1),
            (hf.TopKLogitsWarper, settings.top_k, 0),
            (hf.TopPLogitsWarper, settings.top_p, 1),
            (hf.MinPLogitsWarper, settings.min_p, 0),
        )
        self.warpers = [faster(kind(value)) for kind, value, off in warpers if value != off and not self.is_greedy]
        self.filters = None if self.is_greedy else tuple(value for _, value, _ in warpers)

    def logprobs(self, logits: Tensor, token: int) -> Logprobs:
        """From `logits` before penalties and temperature. Empty unless the request wants them."""
        return [] if self.settings.logprobs is None else logprobs_of(logits, [token], self.settings.logprobs)[0]

    @property
    def grammar_failure(self) -> str | None:
        if self.matcher is None or not self.matcher.is_error():
            return None
        return f"The grammar could not be followed: {self.matcher.get_error().splitlines()[0]:.200}"

    def apply_grammar(self, scores: Tensor) -> Tensor:
        if self.matcher is None:
            return scores
        is_forbidden = np.frombuffer(self.matcher.compute_logit_bias(), np.uint8)[: scores.shape[1]] == 0
        if self.matcher.is_error():  # it would allow EOS, and the reply would pass for a valid one
            is_forbidden[:] = True
        bias = (is_forbidden * _MINUS_INFINITY).view(np.float32)  # several times faster than a `where`
        return scores + torch.from_numpy(bias).to(scores.device)

    def forced_tokens(self) -> list[int]:
        """The only tokens that the grammar allows next. Log-probabilities would need the model's scores for each."""
        if self.matcher is None or self.settings.logprobs is not None or self.matcher.is_error():
            return []
        return self.ends[-1:] if self.matcher.is_stopped() else self.matcher.compute_ff_tokens()

    def skip(self, token: int) -> None:
        """Take a forced token, and leave the state that sampling it would leave."""
        self.random.random()
        self.record(token)

    def record(self, token: int) -> None:
        self.counts[token] += 1
        if self.matcher is not None and token != NO_TOKEN:
            self.matcher.consume_token(token)

    def apply_penalties(self, scores: Tensor) -> Tensor:
        settings = self.settings
        if settings.repetition_penalty != 1:
            seen = to_device([[*self.prompt, *self.counts]], scores.device)
            scores = hf.RepetitionPenaltyLogitsProcessor(settings.repetition_penalty)(seen, scores)
        changes = list(settings.logit_bias.items())
        if settings.presence_penalty or settings.frequency_penalty:
            for token, count in self.counts.items():
                changes.append((token, -settings.presence_penalty - settings.frequency_penalty * count))
        if not changes:
            return scores
        tokens, amounts = zip(*changes, strict=True)
        return scores.index_add(
            1, to_device(tokens, scores.device), to_device(np.array([amounts], np.float32), scores.device)
        )


def sample(samplers: Sequence[Sampler], logits: Tensor) -> list[int]:
    """A token for each row of fp32 `logits`, by that row's sampler, with one host synchronization.

    A row whose scores are not finite gets `NO_TOKEN`.
    """
    pairs = zip(samplers, logits.split(1), strict=True)
    scores = torch.cat([sampler.apply_grammar(sampler.apply_penalties(row)) for sampler, row in pairs])
    tokens, by_filters = top_tokens(scores), defaultdict(list)
    is_finite = scores.gather(1, tokens[:, None]).isfinite()  # a NaN counts as the greatest
    for row, sampler in enumerate(samplers):
        if sampler.filters is not None:
            by_filters[sampler.filters].append(row)
    for rows in by_filters.values():
        own = scores[index := to_device(rows, scores.device)].where(is_finite[index], 0)
        for warper in samplers[rows[0]].warpers:
            own = warper(None, own)
        tokens[index] = draw(own, np.array([samplers[row].random.random() for row in rows])).to(tokens.device)
    chosen = tokens.where(is_finite[:, 0], NO_TOKEN).tolist()
    for sampler, token in zip(samplers, chosen, strict=True):
        sampler.record(token)
    return chosen
