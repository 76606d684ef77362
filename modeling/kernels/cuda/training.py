"""The experts for many tokens, and FP8's linear layer, forward and backward. The host never learns a group's size.

A gathered input is never written out. Each expert's output goes straight to its token's place, so the combine is a
plain sum, with no atomics.
"""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from mla_moe.modeling.kernels.cuda.formats import DTYPES
from mla_moe.modeling.kernels.cuda.grouped import Rows, Term, activate, activate_backward, term, times
from mla_moe.modeling.kernels.cuda.outer import outer
from mla_moe.modeling.kernels.cuda.quantize import quantize_blocks, quantize_rows
from mla_moe.modeling.kernels.fp8 import BLOCK, BlockScaled
from mla_moe.modeling.kernels.groups import sort_choices
from mla_moe.modeling.kernels.matmul import compute_dtype
from mla_moe.modeling.kernels.weights import Weight

if TYPE_CHECKING:
    from mla_moe.modeling.kernels.experts import LowRank

_MAX_ROWS = 2**22  # a grid has at most 65,535 tiles of them


def _are_plain(x: Tensor, *tensors: Any) -> bool:
    return all(
        type(each) in (Tensor, nn.Parameter) and each.dtype in DTYPES and each.device == x.device and each.numel()
        for each in (x, *tensors)
    )


def _multiplies_fp8(device: torch.device) -> bool:
    return device.type != "cuda" or torch.cuda.get_device_capability(device) >= (9, 0)  # or the interpreter


def _fit(x: Tensor, chosen: Tensor, gates: Tensor, gate_up: Any, down: Any) -> bool:
    if not _are_plain(x, gates, gate_up, down) or chosen.numel() > _MAX_ROWS:
        return False
    experts, hidden, width = down.shape
    return (x.shape, gates.shape, gate_up.shape) == ((len(chosen), hidden), chosen.shape, (experts, 2 * width, hidden))


def _adapts(change: "LowRank | None", stack: Any) -> bool:
    if change is None:
        return True
    (experts, outputs, inputs), rank = stack.shape, change.a.shape[1]
    shapes = (experts, rank, inputs), (experts, outputs, rank)
    return not change.dropout and _are_plain(stack, *change[:2]) and (change.a.shape, change.b.shape) == shapes


def adapted_experts(
    x: Tensor,
    chosen: Tensor,
    gates: Tensor,
    gate_up: Weight,
    down: Weight,
    gate_up_change: "LowRank | None",
    down_change: "LowRank | None",
) -> Tensor | None:
    if not (_fit(x, chosen, gates, gate_up, down) and _adapts(gate_up_change, gate_up) and _adapts(down_change, down)):
        return None
    stacks = gate_up, *(gate_up_change or (None, None))[:2], down, *(down_change or (None, None))[:2]
    return _Experts.apply(False, torch.is_grad_enabled(), chosen, x.to(compute_dtype(x)), gates, *stacks).to(x.dtype)


def fp8_experts(x: Tensor, chosen: Tensor, gates: Tensor, gate_up: Tensor, down: Tensor) -> Tensor | None:
    # With a partial block between gate and up, the tiles of their gradient would not line up with the blocks.
    if not (_fit(x, chosen, gates, gate_up, down) and _multiplies_fp8(x.device)) or down.shape[2] % BLOCK:
        return None
    stacks = gate_up, None, None, down, None, None
    return _Experts.apply(True, torch.is_grad_enabled(), chosen, x.to(compute_dtype(x)), gates, *stacks).to(x.dtype)


def fp8_linear(x: Tensor, weight: Tensor, power_of_two: bool) -> Tensor | None:
    fits = x.shape[-1] == weight.shape[1] and x.shape[:-1].numel() <= _MAX_ROWS
    if not (fits and _are_plain(x, weight) and _multiplies_fp8(x.device)):
        return None
    return _Fp8Linear.apply(x.flatten(0, -2).to(compute_dtype(x)), weight, power_of_two).unflatten(0, x.shape[:-1])


class _Fp8Linear(torch.autograd.Function):
    """All rows are one group."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, power_of_two: bool) -> Tensor:
        rows, (blocks, transposed) = quantize_rows(x, power_of_two), quantize_blocks(weight[None])
        ends, ctx.weight_dtype = x.new_full((1,), len(x), dtype=torch.int32), weight.dtype
        ctx.save_for_backward(ends, *rows, *transposed.tensors)
        return times(term(Rows(*rows), blocks), None, ends, x.dtype)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *output_grads: Tensor) -> tuple[Tensor, Tensor | None, None]:
        (ends, *saved), grad = ctx.saved_tensors, output_grads[0].contiguous()
        x_grad = times(term(Rows(*quantize_rows(grad)), BlockScaled(*saved[2:])), None, ends, grad.dtype)
        if not ctx.needs_input_grad[1]:
            return x_grad, None, None
        return x_grad, outer(Rows(grad), Rows(*saved[:2]), ends, ctx.weight_dtype, in_fp8=True)[0], None


class _Sorted:
    """One call's choices, by expert, and the precision of its products."""

    def __init__(self, chosen: Tensor, experts: int, dtype: torch.dtype, in_fp8: bool) -> None:
        self.choices, self.ends = sort_choices(chosen, experts)
        self.tokens, self.shape, self.dtype, self.in_fp8 = self.choices // chosen.shape[1], chosen.shape, dtype, in_fp8

    def rows(self, matrix: Tensor, by_token: bool = False) -> Rows:
        """What is sent to the experts `by_token` is rounded before the gather, with scales that are powers of two."""
        held = quantize_rows(matrix, by_token) if self.in_fp8 else (matrix.contiguous(), None)
        return Rows(held[0], held[1], self.tokens if by_token else None)

    def stack(self, weight: Tensor) -> tuple[Tensor | BlockScaled, tuple[Tensor, Tensor | None]]:
        """A stack as the forward product takes it, and what backward needs for its transpose."""
        if not self.in_fp8:
            return weight.to(self.dtype), (weight.mT, None)
        blocks, transposed = quantize_blocks(weight)
        return blocks, transposed.tensors

    def transposed(self, stack: Tensor, scales: Tensor | None) -> Tensor | BlockScaled:
        return stack.to(self.dtype) if scales is None else BlockScaled(stack, scales)

    def low_rank(self, rows: Rows, first: Any, second: Any, backward: bool = False) -> tuple[Any, Term | None]:
        """The narrow rows between LoRA's factors, and the term that they add."""
        if first is None:
            return None, None
        first, second = (second.mT, first.mT) if backward else (first, second)
        narrow = times(term(rows, first.to(self.dtype)), None, self.ends, self.dtype)
        return narrow, term(Rows(narrow), second.to(self.dtype))

    def combined(self, main: Term, change: Term | None) -> Tensor:
        return times(main, change, self.ends, self.dtype, self.choices).unflatten(0, self.shape).sum(1)

    def stack_grads(self, dtypes: list[Any], rows: Rows, narrow: Any, grad: Rows, narrow_grad: Any) -> list[Any]:
        """The gradients of a stack and of its two factors, where they have a dtype."""
        pairs = (grad, rows), (Rows(narrow_grad), rows), (grad, Rows(narrow))
        return [
            dtype and outer(*pair, self.ends, dtype, self.in_fp8) for pair, dtype in zip(pairs, dtypes, strict=True)
        ]


class _Experts(torch.autograd.Function):
    """`stacks` has each projection's weight and then its two factors."""

    @staticmethod
    def forward(
        ctx: Any, in_fp8: bool, with_grad: bool, chosen: Tensor, x: Tensor, gates: Tensor, *stacks: Any
    ) -> Tensor:
        ctx.by_expert = by_expert = _Sorted(chosen, len(stacks[0]), x.dtype, in_fp8)
        ctx.dtypes = [
            each.dtype if needed else None for each, needed in zip(stacks, ctx.needs_input_grad[5:], strict=True)
        ]
        rows, gates = by_expert.rows(x, by_token=True), gates.flatten()[by_expert.choices]
        gate_up, first = by_expert.stack(stacks[0])
        first_narrow, change = by_expert.low_rank(rows, *stacks[1:3])
        activated, both = activate(term(rows, gate_up), change, by_expert.ends, x.dtype, gates, with_grad)
        activations, (down, second) = by_expert.rows(activated), by_expert.stack(stacks[3])
        second_narrow, change = by_expert.low_rank(activations, *stacks[4:])
        if both is not None:
            kept = *rows[:2], *by_expert.rows(both)[:2], first_narrow, second_narrow
            ctx.save_for_backward(gates, *kept, *first, *stacks[1:3], *second, *stacks[4:])
        return by_expert.combined(term(activations, down), change)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *output_grads: Tensor) -> tuple[Tensor | None, ...]:
        gates, x, x_scales, both, both_scales, first_narrow, second_narrow, *stacks = ctx.saved_tensors
        by_expert, first, second = ctx.by_expert, stacks[:4], stacks[4:]
        grad = by_expert.rows(output_grads[0].to(by_expert.dtype), by_token=True)
        narrow_grad, change = by_expert.low_rank(grad, *second[2:], backward=True)
        main, inputs = term(grad, by_expert.transposed(*second[:2])), Rows(both, both_scales)
        activations, both_grad, shares = activate_backward(main, change, by_expert.ends, by_expert.dtype, gates, inputs)
        second_grads = by_expert.stack_grads(ctx.dtypes[3:], Rows(activations), second_narrow, grad, narrow_grad)
        gates_grad = torch.empty_like(gates).scatter_(0, by_expert.choices, shares.to(gates.dtype))

        rows, grad = Rows(x, x_scales, by_expert.tokens), by_expert.rows(both_grad)
        narrow_grad, change = by_expert.low_rank(grad, *first[2:], backward=True)
        x_grad = by_expert.combined(term(grad, by_expert.transposed(*first[:2])), change)
        first_grads = by_expert.stack_grads(ctx.dtypes[:3], rows, first_narrow, Rows(both_grad), narrow_grad)
        return None, None, None, x_grad, gates_grad.view(by_expert.shape), *first_grads, *second_grads
