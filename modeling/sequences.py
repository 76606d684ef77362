"""Finds the sequences in a batch: its padding, the documents packed into its rows, and each position's target."""

import torch
import torch.nn.functional as F
from torch import Tensor

from mla_moe.modeling.kernels.visibility import Visibility

IGNORED = -100


def _real_tokens(attention_mask: Tensor | None) -> Tensor | None:
    return attention_mask.bool() if attention_mask is not None and attention_mask.ndim == 2 else None


def _documents(position_ids: Tensor, real: Tensor | None) -> Tensor:
    """Number each row's documents. One starts wherever the positions of real tokens start again."""
    starts = position_ids[:, 1:] <= position_ids[:, :-1]
    if real is not None:
        follows_a_token = real.cumsum(1)[:, :-1] > 0
        starts = ((starts & real[:, :-1]) | (position_ids[:, 1:] == 0)) & real[:, 1:] & follows_a_token
    return F.pad(starts.cumsum(1), (1, 0))


def visibility_of(
    queries: int, past: int | Tensor, keys: int, attention_mask: Tensor | None, position_ids: Tensor | None
) -> Visibility:
    """What `queries` new tokens see among `keys` cache slots, of which `past` were filled before."""
    if attention_mask is not None and attention_mask.ndim == 4:
        return Visibility(queries, past, custom=attention_mask)
    real = _real_tokens(attention_mask)
    if isinstance(past, Tensor):
        return Visibility(queries, past, None if real is None else F.pad(real, (0, keys - real.shape[1]), value=True))
    if attention_mask is not None:
        if real is None or real.shape[1] < keys:
            raise ValueError(
                f"attention_mask has shape {tuple(attention_mask.shape)}, but must be [batch, {keys}]: "
                f"it covers {past} cached tokens and {queries} new ones."
            )
        real = real[:, :keys]
    if past or queries == 1:
        return Visibility(queries, past, real)
    documents = None if position_ids is None else _documents(position_ids, real)
    if not torch.compiler.is_compiling():
        # No real token looks ahead to padding on its right, and attention without a mask is much faster.
        real = real if real is not None and (real[:, 1:] > real[:, :-1]).any() else None
        documents = documents if documents is not None and documents.any() else None
    return Visibility(queries, past, real, documents)


class Sequences:
    """A batch's new tokens, as the losses see them. `tokens` is any [batch, tokens, ...] tensor."""

    def __init__(self, tokens: Tensor, attention_mask: Tensor | None, position_ids: Tensor | None) -> None:
        self.attention_mask, self.position_ids = attention_mask, position_ids
        batch, length = tokens.shape[:2]
        real = _real_tokens(attention_mask)
        self.real = tokens.new_ones((batch, length), dtype=torch.bool)
        if real is not None:
            self.real &= real[:, -length:].to(tokens.device)
        # The same within a sequence, different between sequences, and below batch * tokens.
        self.numbers = torch.arange(batch, device=tokens.device)[:, None].expand(batch, length) * length
        if position_ids is not None:
            self.numbers = self.numbers + _documents(position_ids.to(tokens.device), self.real)

    def reaches(self, distance: int) -> Tensor:
        """Where a real token has one of its own sequence `distance` places on."""
        owners = self.numbers.masked_fill(~self.real, -1)
        return self.real & (F.pad(owners, (0, distance), value=-1)[:, distance:] == owners)

    def targets(self, labels: Tensor, distance: int) -> Tensor:
        """Each position's label `distance` places on, or `IGNORED` where that is outside its sequence."""
        return labels.to(self.real.device).roll(-distance, 1).masked_fill(~self.reaches(distance), IGNORED)
