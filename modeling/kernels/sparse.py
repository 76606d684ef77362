"""Attention over each query's chosen keys (DeepSeek-V3.2, eq. 2), and the loss that trains the choice (eq. 3-4).

The cached tensors come as [slots, width]. Backward recomputes each tile of queries, so none of them is saved.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from mla_moe.modeling.kernels.attention import attention, attention_with_weights, latent_attention
from mla_moe.modeling.kernels.backends import accelerated, is_tracing
from mla_moe.modeling.kernels.indexer import TILE, Selection, index_scores
from mla_moe.modeling.kernels.metadata import AttentionMetadata
from mla_moe.modeling.kernels.weights import Weight

Expand = Callable[[Tensor], Tensor]  # from latents to each head's keys and values


def tiles(*tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """From [batch, queries, ...] tensors, pieces of [tokens, ...]."""
    return zip(*(each.flatten(0, 1).split(TILE) for each in tensors), strict=True)


def _recomputed(function: Callable[..., Tensor], *inputs: Any) -> Tensor:
    if torch.is_grad_enabled() and not is_tracing():
        return checkpoint(function, *inputs, use_reentrant=False)
    return function(*inputs)


@accelerated
def sparse_latent_attention(
    query: Tensor,  # [batch, queries, heads, nope + rope]
    latent: Tensor,
    rope_key: Tensor,
    up_projection: Weight,
    selection: Selection,
    scale: float,
) -> Tensor:  # [batch, queries, heads, value width]
    """In latent space. Each query is a sequence of its own, of its chosen keys."""

    def attend(query: Tensor, slots: Tensor, last: Tensor) -> Tensor:
        chosen = F.embedding(slots, latent), F.embedding(slots, rope_key)
        return latent_attention(query[:, None], *chosen, up_projection, AttentionMetadata(1, last), scale)[:, 0]

    return torch.cat([_recomputed(attend, *tile) for tile in tiles(query, *selection)]).unflatten(0, query.shape[:2])


def _distinct(slots: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Those of `count` slots that are in use, and each of `slots` as an index into them."""
    if is_tracing():  # no shape may depend on the values
        return torch.arange(count, device=slots.device), slots
    is_used = slots.new_zeros(count, dtype=torch.bool).index_fill_(0, slots.flatten(), True)
    return is_used.nonzero()[:, 0], (is_used.cumsum(0) - 1)[slots]


def mask_of(slots: Tensor, count: int) -> Tensor:  # [..., chosen] to [..., count]
    return slots.new_zeros((*slots.shape[:-1], count), dtype=torch.bool).scatter(-1, slots, True)


def _masked(op: Any, query: Tensor, expanded: Tensor, rope_key: Tensor, slots: Tensor, *options: float) -> Any:
    """Dense attention of a tile over the keys that any of its queries chose, with a mask of those that each did."""
    keys, places = _distinct(slots, len(expanded))
    metadata = AttentionMetadata(len(query), custom=mask_of(places, len(keys))[None, None])
    chosen = expanded.index_select(0, keys)[None], rope_key.index_select(0, keys)[None]
    return op(query[None], *chosen, metadata, *options), places


def sparse_attention(
    query: Tensor, latent: Tensor, rope_key: Tensor, expand: Expand, selection: Selection, scale: float, dropout: float
) -> Tensor:
    """`sparse_latent_attention`, over each head's keys and values."""
    used, slots = _distinct(selection.slots, len(latent))
    expanded, rope_key = expand(latent[None, used])[0], rope_key[used]

    def attend(query: Tensor, slots: Tensor) -> Tensor:
        return _masked(attention, query, expanded, rope_key, slots, scale, dropout)[0][0]

    return torch.cat([_recomputed(attend, *tile) for tile in tiles(query, slots)]).unflatten(0, query.shape[:2])


def attention_shares(
    query: Tensor, latent: Tensor, rope_key: Tensor, expand: Expand, selection: Selection, scale: float
) -> Tensor:  # as `selection.slots`, fp32
    """Each chosen key's share of a query's attention, over all heads."""
    expanded, shares = expand(latent[None])[0], []
    for own, slots in tiles(query, selection.slots):
        (_, weights), places = _masked(attention_with_weights, own, expanded, rope_key, slots, scale, 0.0)
        shares.append(weights[0].sum(0, dtype=torch.float32).gather(1, places))
    return F.normalize(torch.cat(shares).view_as(selection.slots) * _is_chosen(selection), p=1, dim=-1)


def indexer_divergence(query: Tensor, key: Tensor, weights: Tensor, selection: Selection, shares: Tensor) -> Tensor:
    """For each query, KL(`shares` || the softmax of its index scores), over its chosen keys."""

    def chosen_scores(query: Tensor, weights: Tensor, slots: Tensor) -> Tensor:
        keys, places = _distinct(slots, len(key))
        return index_scores(query[None], key[None, keys], weights[None])[0].gather(1, places)

    scores = torch.cat([_recomputed(chosen_scores, *tile) for tile in tiles(query, weights, selection.slots)])
    scores = scores.view_as(shares) * query.shape[2:].numel() ** -0.5
    scores = scores.where(_is_chosen(selection), torch.finfo(scores.dtype).min)
    return F.kl_div(scores.log_softmax(-1), shares, reduction="none").sum(-1)


def _is_chosen(selection: Selection) -> Tensor:
    return torch.arange(selection.slots.shape[-1], device=selection.last.device) <= selection.last[..., None]
