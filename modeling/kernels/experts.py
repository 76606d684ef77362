"""The routed experts' sum (eq. 12), with no token dropped, and with LoRA factors that are never multiplied out.

Backward needs only the input and SwiGLU's inputs: it gathers and activates again, as the paper does (§3.3.3). The gate
scales the narrow activation and not the wide output, so no expert's output is saved either.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from mla_moe.modeling.kernels.backends import accelerated, cpu_kernels, kernels_for
from mla_moe.modeling.kernels.groups import (
    SIDE_MULTIPLE,
    Group,
    OneExpert,
    Projection,
    choose_method,
    group_choices,
)
from mla_moe.modeling.kernels.matmul import compute_dtype, zeros_like
from mla_moe.modeling.kernels.weight_gradients import WeightGradients, may_defer
from mla_moe.modeling.kernels.weights import Weight


class LowRank(NamedTuple):
    """`b @ a`, to be added to each expert's matrix."""

    a: Tensor  # [experts, rank, inputs]
    b: Tensor  # [experts, outputs, rank]
    dropout: float = 0.0  # on the input of `a`. A token has one mask for all its experts.


@accelerated
def routed_experts(
    x: Tensor,  # [tokens, hidden]
    chosen: Tensor,  # [tokens, top_k]
    gates: Tensor,  # [tokens, top_k]
    gate_up: Weight,  # [experts, 2 * width, hidden]
    down: Weight,  # [experts, hidden, width]
) -> Tensor:
    return adapted_experts(x, chosen, gates, gate_up, down, None, None)


@accelerated
def adapted_experts(
    x: Tensor,
    chosen: Tensor,
    gates: Tensor,
    gate_up: Weight,
    down: Weight,
    gate_up_change: LowRank | None,
    down_change: LowRank | None,
) -> Tensor:
    dtype, changes = compute_dtype(x), (gate_up_change, down_change)
    stacks = gate_up, *(gate_up_change or (None, None))[:2], down, *(down_change or (None, None))[:2]
    with torch.autocast(x.device.type, enabled=False):
        rows, masks = x.to(dtype), [_dropout_mask(x, change, dtype) for change in changes]
        groups = _groups(rows, chosen, *_projections(stacks, masks))
        # Whether there will be a backward pass, and whether it may put the weights' gradients off.
        modes = torch.is_grad_enabled(), may_defer(gate_up, down) and not any(changes)
        return _Experts.apply(groups, masks, modes, rows, gates, *stacks).to(x.dtype)


def _groups(x: Tensor, chosen: Tensor, first: Projection, second: Projection) -> list[Group]:
    if (kernels := cpu_kernels(x)) and (group := kernels.fused_group(x, chosen, first, second)):
        return [group]
    odd_rank = any(each.a.shape[1] % SIDE_MULTIPLE for each in (first, second) if each.a is not None)
    method = choose_method(first.weight, x.dtype, len(chosen), chosen.shape[1], is_aligned=not odd_rank)
    return group_choices(chosen, second.weight.shape[0], method)


def _dropout_mask(x: Tensor, change: LowRank | None, dtype: torch.dtype) -> Tensor | None:
    if change is None or not change.dropout:
        return None
    return F.dropout(x.new_ones(len(x), change.a.shape[2], dtype=dtype), change.dropout)


def runs_without_waiting(x: Tensor, top_k: int, gate_up: Weight) -> bool:
    """Whether `routed_experts` on a GPU leaves the sizes of the groups there, as a CUDA graph needs."""
    kernels = kernels_for(x) if isinstance(gate_up, Tensor) and gate_up.dtype == x.dtype else None
    if kernels is not None and len(x) <= kernels.MAX_TOKENS:
        return True
    return choose_method(gate_up, compute_dtype(x), len(x), top_k) not in ("one by one", "grouped on the host")


def _projections(stacks: Sequence[Any], masks: Sequence[Tensor | None]) -> tuple[Projection, Projection]:
    """`stacks` has each projection's weight and then its two factors."""
    return Projection._make([*stacks[:3], masks[0]]), Projection._make([*stacks[3:], masks[1]])


def _stack_grads(
    group: Any, grads: list[Any], mask: Tensor | None, rows: Tensor, narrow: Any, grad: Tensor, narrow_grad: Any
) -> list[Any]:
    """The gradients of a stack and of its factors, with this group's part. Those that are not needed stay None."""
    operands = (grad, rows, None), (narrow_grad, rows, mask), (grad, narrow, None)
    return [
        None if stack is None else group.write_outer(left, right, stack, own_mask)
        for stack, (left, right, own_mask) in zip(grads, operands, strict=True)
    ]


def _zeros(groups: list[Group], like: Tensor, dtype: torch.dtype) -> Tensor:
    """Where the groups' results go. A single group for all experts brings its own tensor."""
    whole = any(not isinstance(group, OneExpert) for group in groups)
    return like.new_empty(0) if whole else zeros_like(like, dtype)


def _joined(parts: tuple[Any, ...]) -> Tensor | None:
    """One allocation: hundreds of long-lived ones, of every size, would fragment the heap."""
    return parts[0] if len(parts) == 1 or parts[0] is None else torch.cat(parts)


class _Experts(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, groups: list[Group], masks: Any, modes: Any, x: Tensor, gates: Tensor, *stacks: Weight | None
    ) -> Tensor:
        with_grad, ctx.deferrable = modes[0], stacks if modes[1] else None
        first, second = _projections(stacks, masks)
        total, flat_gates, saved = _zeros(groups, x, torch.promote_types(x.dtype, torch.float32)), gates.flatten(), []
        for group in groups:
            both, first_narrow = group.project(group.gather(x), first)
            out, second_narrow = group.project(group.activate(both, group.gates(flat_gates)), second)
            total = group.add_by_token(out, total)
            saved += [(both, first_narrow, second_narrow)] if with_grad else []
        ctx.groups, ctx.quantized = groups, [None if isinstance(each, Tensor) else each for each in stacks]
        tensors = (each if isinstance(each, Tensor) else None for each in stacks)
        ctx.save_for_backward(x, gates, *masks, *tensors, *map(_joined, zip(*saved, strict=True)))
        return total

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *output_grads: Tensor) -> tuple[Tensor | None, ...]:
        x, gates, *rest = ctx.saved_tensors
        masks, rest = rest[:2], rest[2:]
        groups, saved, total_grad = ctx.groups, rest[6:], output_grads[0].to(x.dtype)
        stacks = [quantized or plain for quantized, plain in zip(ctx.quantized, rest[:6], strict=True)]
        wanted = zip(stacks, ctx.needs_input_grad[5:], strict=True)
        grads = [_zeros(groups, stack, stack.dtype) if needed else None for stack, needed in wanted]
        first, second = _projections(stacks, masks)
        x_grad, flat_gates = _zeros(groups, x, output_grads[0].dtype), gates.flatten()
        gates_grad, later = torch.empty_like(flat_gates), WeightGradients(ctx.deferrable)
        sizes = [len(group.tokens) for group in groups]
        saved = [[None] * len(groups) if joined is None else joined.split(sizes) for joined in saved]

        def write(place: slice, group: Group, *operands: Any) -> None:
            grads[place] = _stack_grads(group, grads[place], *operands)

        for group, both, first_narrow, second_narrow in zip(groups, *saved, strict=True):
            out_grad = group.gather(total_grad)
            activation_grad, narrow_grad = group.project(out_grad, second, backward=True)
            activation, both_grad, shares = group.activate_backward(both, group.gates(flat_gates), activation_grad)
            gates_grad[group.choices] = shares[: len(group.choices)]
            later.run(partial(write, slice(3, 6), group, second.mask, activation, second_narrow, out_grad, narrow_grad))
            rows_grad, narrow_grad = group.project(both_grad, first, backward=True)
            rows = group.gather(x)
            later.run(partial(write, slice(3), group, first.mask, rows, first_narrow, both_grad, narrow_grad))
            x_grad = group.add_by_token(rows_grad, x_grad)
        return None, None, None, x_grad, gates_grad.view_as(gates), *later.results(lambda: grads)
