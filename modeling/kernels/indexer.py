"""The lightning indexer's ops (DeepSeek-V3.2, eq. 1): it scores every key for a query, and keeps the best.

Queries go in tiles, so that no matrix of queries by keys is ever whole.
"""

from contextlib import nullcontext
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from mla_moe.modeling.kernels.backends import accelerated, is_tracing
from mla_moe.modeling.kernels.dense import rotate
from mla_moe.modeling.kernels.metadata import AttentionMetadata

TILE = 128  # queries. A pass that can be replayed has no more.
_CPU_PRODUCTS, _GPU_PRODUCTS = 2**22, 2**27  # of a head and a key, held at a time


class Selection(NamedTuple):
    """Each query's chosen keys, in their order. A slot is a row of the cache, with its batch flattened."""

    slots: Tensor  # [batch, queries, count]. Those after the `last` repeat the first.
    last: Tensor  # [batch, queries]


@accelerated
def layer_norm(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    with torch.autocast("cuda", enabled=False) if x.is_cuda else nullcontext():
        return F.layer_norm(x.to(weight.dtype), weight.shape, weight, bias, eps)


@accelerated
def rotate_leading(x: Tensor, rotation: Tensor, interleaved: bool) -> Tensor:
    """As `rotate`, but on the first channels of each head of `x`, which is [batch, tokens, heads, width]."""
    turned, unturned = x.tensor_split([rotation.shape[-1]], -1)
    return torch.cat([rotate(turned, turned[:, :, 0], rotation, interleaved)[0], unturned], -1)


def index_scores(query: Tensor, key: Tensor, weights: Tensor) -> Tensor:  # [batch, queries, keys], fp32
    """Equation 1, without its constant factor: the sum over heads of weight * ReLU(query . key)."""
    with torch.autocast(query.device.type, enabled=False):
        products = torch.einsum("bthd,bsd->bths", query.float(), key.float())
        return torch.einsum("bth,bths->bts", weights.float(), products.relu())


@accelerated
def top_keys(
    query: Tensor,  # [batch, queries, heads, width]
    key: Tensor,  # [batch, keys, width], or a paged cache's [slots, width]
    weights: Tensor,  # [batch, queries, heads]
    metadata: AttentionMetadata,
    count: int,
) -> Selection:
    """The `count` keys with the highest scores, of those that each query may see. Of keys that tie, the earlier win."""
    query, key, weights = query.detach(), key.detach(), weights.detach()
    if (slots := metadata.slots) is None:
        slots = torch.arange(key.shape[:2].numel(), device=key.device).view(key.shape[:2])
    else:
        key = F.embedding(slots, key)
    tiles = []
    for start in range(0, query.shape[1], TILE):
        rows = slice(start, min(start + TILE, query.shape[1]))
        columns = _within_reach(metadata, rows, key.shape[1])
        visible = _as_visibility(metadata.mask_tile(rows, columns, key.device)).expand(len(key), rows.stop - start, -1)
        chosen, last = _best(query[:, rows], key[:, columns], weights[:, rows], visible, count)
        tiles.append((slots[:, columns].gather(1, chosen.flatten(1)).view_as(chosen), last))
    return Selection(*(torch.cat(each, 1) for each in zip(*tiles, strict=True)))


def _within_reach(metadata: AttentionMetadata, rows: slice, keys: int) -> slice:
    """A range that holds every key that these queries may see."""
    if metadata.custom is not None or isinstance(metadata.past, Tensor):
        return slice(0, keys)
    if (documents := metadata.documents) is None or is_tracing():
        return slice(0, metadata.past + rows.stop)
    return slice(int((documents < documents[:, rows.start, None]).sum(1).min()), rows.stop)


def _as_visibility(mask: Tensor) -> Tensor:  # [batch, heads, queries, keys] to [batch, queries, keys]
    return (mask > torch.finfo(mask.dtype).min if mask.is_floating_point() else mask).any(1)


def _best(query: Tensor, key: Tensor, weights: Tensor, visible: Tensor, count: int) -> tuple[Tensor, Tensor]:
    if (keys := key.shape[1]) > count:
        at_a_time = max(TILE, (_CPU_PRODUCTS if key.is_cpu else _GPU_PRODUCTS) // weights.numel())
        scores = torch.cat([index_scores(query, part, weights) for part in key.split(at_a_time, 1)], -1)
        scores = scores.nan_to_num(torch.inf, torch.inf).masked_fill(~visible, -torch.inf)
        least = scores.topk(count, sorted=False).values.amin(-1, keepdim=True)
        better, tied = scores > least, scores == least
        visible = visible & (better | (tied & (tied.cumsum(-1) <= count - better.sum(-1, keepdim=True))))
    places = torch.arange(keys, device=key.device).where(visible, keys)
    chosen = F.pad(places.topk(min(count, keys), largest=False).values, (0, max(0, count - keys)), value=keys)
    # Only a caller's own mask can leave a query with no key.
    return chosen.where(chosen < keys, chosen[..., :1] % keys), (visible.sum(-1) - 1).clamp(min=0)
