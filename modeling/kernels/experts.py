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

from mla_moe.modeling.kernels.backends import accelerated, kernels_for
from mla_moe.modeling.kernels.groups import (
    SIDE_MULTIPLE,
    Group,
    OneExpert,
    QuantizedStack,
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
    dtype = compute_dtype(x)
    stacks = gate_up, *(gate_up_change or (None, None))[:2], down, *(down_change or (None, None))[:2]
    odd_rank = any(change.a.shape[1] % SIDE_MULTIPLE for change in (gate_up_change, down_change) if change)
    method = choose_method(gate_up, dtype, len(chosen), chosen.shape[1], is_aligned=not odd_rank)
    with torch.autocast(x.device.type, enabled=False):
        groups = group_choices(chosen, down.shape[0], method)
        masks = [_dropout_mask(x, change, dtype) for change in (gate_up_change, down_change)]
        # Whether there will be a backward pass, and whether it may put the weights' gradients off.
        modes = torch.is_grad_enabled(), may_defer(gate_up, down) and not (gate_up_change or down_change)
        return _Experts.apply(groups, masks, modes, x.to(dtype), gates, *stacks).to(x.dtype)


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


class _Projection:
    """A stack of matrices with its optional LoRA factors, and the gradients of those that need one."""

    def __init__(self, stacks: Sequence[Any], mask: Tensor | None, grads: Sequence[Tensor | None]) -> None:
        self.weight, self.a, self.b = stacks
        self.mask, self.grads = mask, list(grads)

    def _dropped(self, group: Group, rows: Tensor) -> Tensor:
        return rows if self.mask is None else rows * self.mask.index_select(0, group.tokens)

    def forward(self, group: Group, rows: Tensor) -> tuple[Tensor, Tensor | None]:
        """The output, and the narrow rows between the factors."""
        out = group.times(rows, self.weight)
        if self.a is None:
            return out, None
        narrow = group.times(self._dropped(group, rows), self.a)
        return out.add_(group.times(narrow, self.b)), narrow

    def input_grad(self, group: Group, grad: Tensor) -> tuple[Tensor, Tensor | None]:
        """The gradients of the input and of the narrow rows."""
        rows_grad = group.times(grad, self.weight.mT)
        if self.a is None:
            return rows_grad, None
        narrow_grad = group.times(grad, self.b.mT)
        return rows_grad.add_(self._dropped(group, group.times(narrow_grad, self.a.mT))), narrow_grad

    def write_grads(self, group: Any, rows: Tensor, narrow: Any, grad: Tensor, narrow_grad: Any) -> None:
        for index, operands in enumerate([(grad, rows), (narrow_grad, self._dropped(group, rows)), (grad, narrow)]):
            if (stack := self.grads[index]) is not None:
                self.grads[index] = group.write_outer(*operands, stack)


def _projections(
    stacks: Sequence[Any], masks: Sequence[Tensor | None], grads: Sequence[Tensor | None] = ()
) -> tuple[_Projection, _Projection]:
    """`stacks` has each projection's weight and then its two factors."""
    stacks = [each if each is None or isinstance(each, Tensor) else QuantizedStack(each) for each in stacks]
    return _Projection(stacks[:3], masks[0], grads[:3]), _Projection(stacks[3:], masks[1], grads[3:])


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
            both, first_narrow = first.forward(group, x.index_select(0, group.tokens))
            gate, up = both.chunk(2, 1)
            activation = F.silu(gate).mul_(up).mul_(group.gates(flat_gates).to(x.dtype))
            out, second_narrow = second.forward(group, activation)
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
        first, second = _projections(stacks, masks, grads)
        x_grad, flat_gates = _zeros(groups, x, output_grads[0].dtype), gates.flatten()
        gates_grad, later = torch.empty_like(flat_gates), WeightGradients(ctx.deferrable)
        sizes = [len(group.tokens) for group in groups]
        saved = [[None] * len(groups) if joined is None else joined.split(sizes) for joined in saved]
        for group, both, first_narrow, second_narrow in zip(groups, *saved, strict=True):
            out_grad, weights = total_grad.index_select(0, group.tokens), group.gates(flat_gates).to(x.dtype)
            gate, up = both.chunk(2, 1)
            gated = F.silu(gate)
            activation = gated * up
            activation_grad, narrow_grad = second.input_grad(group, out_grad)
            gates_grad[group.choices] = (activation_grad * activation).sum(1, dtype=gates.dtype)[: len(group.choices)]
            later.run(
                partial(second.write_grads, group, activation.mul_(weights), second_narrow, out_grad, narrow_grad)
            )
            activation_grad *= weights
            both_grad = torch.cat(
                [torch.ops.aten.silu_backward(activation_grad * up, gate), gated.mul_(activation_grad)], 1
            )
            rows_grad, narrow_grad = first.input_grad(group, both_grad)
            rows = x.index_select(0, group.tokens)
            later.run(partial(first.write_grads, group, rows, first_narrow, both_grad, narrow_grad))
            x_grad = group.add_by_token(rows_grad, x_grad)
        return None, None, None, x_grad, gates_grad.view_as(gates), *later.results(lambda: first.grads + second.grads)
