"""Choosing a token from scores, without the full sorts and the random number per word that cost more than a step."""

import copy

import numpy as np
import torch
from torch import Tensor
from transformers import LogitsProcessor, TopKLogitsWarper, TopPLogitsWarper

from mla_moe.modeling.kernels.cross_entropy import top_words


def most_likely(scores: Tensor) -> np.ndarray:
    return top_words(scores).cpu().numpy()


def draw(scores: Tensor, uniforms: np.ndarray) -> np.ndarray:
    """The token on which each row's number from [0, 1) falls, where the probabilities lie end to end."""
    ends = scores.softmax(-1).cpu().cumsum(-1, dtype=torch.float64).numpy()
    if not np.isfinite(ends[:, -1]).all():
        raise FloatingPointError("No token can be sampled: the scores are not finite, or forbid every token.")
    return np.array([own.searchsorted(point, "right") for own, point in zip(ends, uniforms * ends[:, -1], strict=True)])


class _TopK(TopKLogitsWarper):
    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        if not scores.is_cpu or scores.dtype != torch.float32 or self.top_k >= scores.shape[-1]:
            return super().__call__(input_ids, scores)
        values = scores.numpy()
        least = np.partition(values, -self.top_k)[..., -self.top_k, None]
        return torch.from_numpy(np.where(values < least, np.float32(self.filter_value), values))


class _TopP(TopPLogitsWarper):
    """It sorts only the values, which NumPy does with vector instructions, and then cuts at the least that stays."""

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        if not scores.is_cpu or scores.dtype != torch.float32 or self.filter_value != -np.inf:
            return super().__call__(input_ids, scores)
        kept = scores.numpy().copy()
        for own in kept:
            ascending = np.sort(own[own != -np.inf])
            if len(ascending) > self.min_tokens_to_keep:
                ends = torch.from_numpy(ascending).softmax(0).cumsum(0).numpy()
                cut = min(ends.searchsorted(np.float32(1 - self.top_p), "right"), len(ends) - self.min_tokens_to_keep)
                # Of those equal to it, transformers drops as many, and leaves to its sort which.
                equals = np.flatnonzero(own == ascending[cut])[: cut - ascending.searchsorted(ascending[cut])]
                own[:] = np.where(own < ascending[cut], np.float32(-np.inf), own)
                own[equals] = -np.inf
        return torch.from_numpy(kept)


FASTER = {TopKLogitsWarper: _TopK, TopPLogitsWarper: _TopP}


def faster(processor: LogitsProcessor) -> LogitsProcessor:
    """A processor that keeps the same scores."""
    if type(processor) in FASTER:
        processor = copy.copy(processor)
        processor.__class__ = FASTER[type(processor)]
    return processor
