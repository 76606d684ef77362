"""Routing in two launches: the logits, then the scores, the group limit and the top K."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from mla_moe.modeling.kernels.cuda.formats import Matrix, readable
from mla_moe.modeling.kernels.cuda.gemv import project
from mla_moe.modeling.kernels.routing import Routing, RoutingRule

_MAX_TOKENS = 256


@triton.jit
def _first_largest(values: tl.tensor, numbers: tl.tensor, axis: tl.constexpr) -> tl.tensor:
    """The lowest of the numbers whose value is the largest, keeping the axis."""
    return tl.min(tl.where(values == tl.max(values, axis, keep_dims=True), numbers, 2**30), axis, keep_dims=True)


@triton.jit
def _select(
    logits: tl.tensor,
    bias: tl.tensor,
    gates: tl.tensor,
    chosen: tl.tensor,
    scale: float,
    TOP_K: tl.constexpr,
    GROUPS: tl.constexpr,
    KEPT: tl.constexpr,
    SIZE: tl.constexpr,
    NORMALIZE: tl.constexpr,
    GROUP_BLOCK: tl.constexpr,
    SIZE_BLOCK: tl.constexpr,
    SLOT_BLOCK: tl.constexpr,
) -> None:
    token, out = tl.program_id(0), float("-inf")
    groups, members = tl.arange(0, GROUP_BLOCK)[:, None], tl.arange(0, SIZE_BLOCK)[None, :]
    exists = (groups < GROUPS) & (members < SIZE)
    experts = tl.where(exists, groups * SIZE + members, 2**30)
    own_logits = logits + token * GROUPS * SIZE
    biased = tl.sigmoid(tl.load(own_logits + experts, exists, 0.0)) + tl.load(bias + experts, exists, 0.0)
    # Finite stand-ins that sort as in `torch.topk`, NaN first. Minus infinity is left to mark what is taken.
    biased = tl.where(exists, tl.where(biased == biased, tl.minimum(tl.maximum(biased, -1e30), 1e30), 1e34), out)
    if KEPT < GROUPS:
        group_scores = tl.max(biased, 1, keep_dims=True)
        if SIZE > 1:
            group_scores += tl.max(
                tl.where(experts == _first_largest(biased, experts, 1), out, biased), 1, keep_dims=True
            )
        for _ in tl.static_range(KEPT):
            group_scores = tl.where(groups == _first_largest(group_scores, groups, 0), out, group_scores)
        biased = tl.where(group_scores == out, biased, out)

    biased, experts = tl.ravel(biased), tl.ravel(experts)
    slots = tl.arange(0, SLOT_BLOCK)
    picks = tl.zeros([SLOT_BLOCK], tl.int32)
    for slot in tl.static_range(TOP_K):
        best = _first_largest(biased, experts, 0)
        picks, biased = tl.where(slots == slot, best, picks), tl.where(experts == best, out, biased)
    weights = tl.where(slots < TOP_K, tl.sigmoid(tl.load(own_logits + picks)), 0.0)
    if NORMALIZE:
        weights = weights / (tl.sum(weights) + 1e-20)
    tl.store(gates + token * TOP_K + slots, weights * scale, slots < TOP_K)
    tl.store(chosen + token * TOP_K + slots, picks, slots < TOP_K)


def route(x: Tensor, weight: Tensor, bias: Tensor | None, rule: RoutingRule) -> Routing | None:
    if bias is None or rule.softmax or rule.group_top != 2:
        return None
    (experts, hidden), tokens, x = weight.shape, len(x), x.contiguous()
    if tokens > _MAX_TOKENS or x.shape[1:] != (hidden,) or bias.shape != (experts,) or experts % rule.groups:
        return None
    if not all(readable(tensor, tensor) and tensor.device == x.device for tensor in (x, weight, bias)):
        return None
    logits = project(x, Matrix(weight, None, "plain"), None, torch.float32)
    gates = logits.new_empty((tokens, rule.top_k))
    chosen, size = torch.empty_like(gates, dtype=torch.int64), experts // rule.groups
    blocks = map(triton.next_power_of_2, (rule.groups, size, rule.top_k))
    sizes = rule.top_k, rule.groups, rule.kept_groups, size, rule.normalize
    _select[(tokens,)](logits, bias, gates, chosen, rule.scale, *sizes, *blocks, num_warps=1)
    return Routing(logits, gates, chosen)
