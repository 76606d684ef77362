"""The experts' products for training, in every weight format, with the gather and the LoRA factors inside.

A task takes some rows of one expert. It dequantizes a few rows of the weight at a time, while they are in the cache.
Activations are not quantized, so the results are those of the plain weights.
"""

import itertools
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from mla_moe.modeling.kernels.cpu import buffers, simd
from mla_moe.modeling.kernels.cpu.dequantizing import read_rows, source_of
from mla_moe.modeling.kernels.cpu.emitter import LANES
from mla_moe.modeling.kernels.cpu.matmul import gemm, task_range, token_block, token_limit
from mla_moe.modeling.kernels.cpu.operands import is_plain, task_count
from mla_moe.modeling.kernels.cpu.panels import DEPTH, PANEL_COLUMNS, add_product, zero_sums
from mla_moe.modeling.kernels.cpu.stages import Stage, helper
from mla_moe.modeling.kernels.cpu.tape import launch
from mla_moe.modeling.kernels.groups import AllExperts, Projection, sort_choices
from mla_moe.modeling.kernels.matmul import empty

_TASK_ROWS = 192
_WEIGHT_ROWS = 48  # dequantized at a time: a multiple of `gemm`'s tile and of the vector's lanes
_OUTER_ROWS = 96


@helper
def _rows(matrix: np.ndarray, tokens: np.ndarray, by_token: int, start: int, end: int) -> np.ndarray:
    if not by_token:
        return matrix[start:end]
    out = buffers.empty_like(end - start, matrix.shape[1], matrix)
    for row in range(len(out)):
        simd.copy_row(matrix, tokens[0, start + row], out, row)
    return out


@helper
def _drop(rows: np.ndarray, mask: np.ndarray, tokens: np.ndarray, start: int, out: np.ndarray) -> np.ndarray:
    for row in range(len(out)):
        for column in range(0, mask.shape[1], LANES):
            simd.store(out, row, column, simd.load(rows, row, column) * simd.load(mask, tokens[0, start + row], column))
    return out


@helper
def _dropped(rows: np.ndarray, mask: np.ndarray, tokens: np.ndarray, start: int) -> np.ndarray:
    return _drop(rows, mask, tokens, start, buffers.empty_like(len(rows), rows.shape[1], rows)) if len(mask) else rows


@helper
def _times(x: np.ndarray, weight: np.ndarray, first: int, last: int, sums: np.ndarray) -> None:
    """`sums = x @ weight[first:last].T`."""
    block = token_block(len(x), x)
    for start in range(0, len(x), block):
        gemm(x[start : start + block], weight, None, first, last, sums[start:])


@helper
def _store(sums: np.ndarray, out: np.ndarray) -> None:
    for row in range(len(out)):
        for column in range(0, out.shape[1], LANES):
            simd.store(out, row, column, simd.load(sums, row, column))


@Stage
def _project(
    task: int,
    tasks: int,
    ranges: np.ndarray,  # for each task: an expert, and the start and end of its rows
    tokens: np.ndarray,
    x: np.ndarray,
    by_token: int,
    values: np.ndarray,
    scales: np.ndarray,
    reader: int,
    height: int,
    backward: int,
    first: np.ndarray,  # [experts * rank, columns of x]
    second: np.ndarray,  # [experts * rank, columns of out]
    mask: np.ndarray,
    narrow: np.ndarray,
    out: np.ndarray,
) -> None:
    expert, start, end = ranges[task, 0], ranges[task, 1], ranges[task, 2]
    source, inputs, outputs, rank = (values, scales, reader, height), x.shape[1], out.shape[1], narrow.shape[1]
    own, sums = _rows(x, tokens, by_token, start, end), zero_sums(end - start, outputs)
    room = buffers.empty_like(DEPTH if backward else _WEIGHT_ROWS, outputs if backward else inputs, x)
    for row in range(0, 0 if backward else outputs, len(room)):
        count = min(len(room), outputs - row)
        _times(own, read_rows(source, expert * outputs + row, room[:count]), np.int64(0), count, sums[:, row:])
    if rank:
        low = zero_sums(len(own), rank)
        kept = own if backward else _dropped(own, mask, tokens, start)
        _times(kept, first, expert * rank, (expert + 1) * rank, low)
        _store(low, narrow[start:end])
        add_product(narrow[start:end], np.int64(0), second[expert * rank : (expert + 1) * rank], sums)
        if backward and len(mask):
            _drop(sums, mask, tokens, start, sums[: len(own)])
    for row in range(0, inputs if backward else 0, len(room)):
        count = min(len(room), inputs - row)
        weight = read_rows(source, expert * inputs + row, room[:count])[:count]
        add_product(own[:, row : row + count], np.int64(0), weight, sums)
    _store(sums, out[start:end])


@Stage
def _outer(
    task: int,
    tasks: int,
    starts: np.ndarray,
    tokens: np.ndarray,
    left: np.ndarray,
    left_by_token: int,
    right: np.ndarray,
    right_by_token: int,
    mask: np.ndarray,
    out: np.ndarray,
) -> None:
    experts = starts.shape[1] - 1
    expert, part = divmod(task, tasks // experts)
    first, last = task_range(left.shape[1], part, tasks // experts)
    sums = zero_sums(last - first, right.shape[1])
    for start in range(starts[0, expert], starts[0, expert + 1], DEPTH):
        end = min(start + DEPTH, starts[0, expert + 1])
        rights = _dropped(_rows(right, tokens, right_by_token, start, end), mask, tokens, start)
        add_product(_rows(left[:, first:last], tokens, left_by_token, start, end), np.int64(1), rights, sums)
    _store(sums, out[expert * left.shape[1] + first : expert * left.shape[1] + last])


@Stage
def _activate(task: int, tasks: int, both: np.ndarray, weights: np.ndarray, out: np.ndarray) -> None:
    gates, ups = both[:, : out.shape[1]], both[:, out.shape[1] :]
    for row in range(*task_range(len(out), task, tasks)):
        for column in range(0, out.shape[1], LANES):
            value = simd.silu(simd.load(gates, row, column)) * simd.load(ups, row, column)
            simd.store(out, row, column, value * simd.splat(weights[row, 0]))


@Stage
def _activate_backward(
    task: int,
    tasks: int,
    both: np.ndarray,
    weights: np.ndarray,
    grad: np.ndarray,  # which the activations replace
    both_grad: np.ndarray,
    weights_grad: np.ndarray,
) -> None:
    width, one = grad.shape[1], simd.splat(1)
    gates, ups, gates_grad, ups_grad = both[:, :width], both[:, width:], both_grad[:, :width], both_grad[:, width:]
    for row in range(*task_range(len(grad), task, tasks)):
        weight, total = simd.splat(weights[row, 0]), simd.splat(0)
        for column in range(0, width, LANES):
            gate, up, own = simd.load(gates, row, column), simd.load(ups, row, column), simd.load(grad, row, column)
            sigmoid = simd.sigmoid(gate)
            gated = gate * sigmoid
            total += own * gated * up
            simd.store(gates_grad, row, column, own * weight * up * (sigmoid + gated * (one - sigmoid)))
            simd.store(ups_grad, row, column, own * weight * gated)
            simd.store(grad, row, column, gated * up * weight)
        weights_grad[row, 0] = simd.total(total)


class _ByToken(NamedTuple):
    """Rows that the kernels gather as they read."""

    matrix: Tensor


def _operand(rows: Tensor | _ByToken) -> tuple[Tensor, bool]:
    return (rows.matrix, True) if isinstance(rows, _ByToken) else (rows, False)


class FusedExperts(AllExperts):
    def __init__(self, chosen: Tensor, experts: int) -> None:
        choices, ends = sort_choices(chosen, experts)
        super().__init__(ends, choices, chosen.shape[1])
        starts, ranges = [0, *ends[:-1].tolist(), len(choices)], []
        for expert, (start, end) in enumerate(itertools.pairwise(starts)):
            parts = -(-(end - start) // _TASK_ROWS)
            cuts = [start + (end - start) * part // parts for part in range(parts)]
            ranges += [(expert, *own) for own in itertools.pairwise([*cuts, end])]
        ranges.sort(key=lambda own: own[1] - own[2])  # the longest first, so that the threads end together
        self.starts, self.ranges = torch.tensor(starts, device="cpu"), torch.tensor(ranges, device="cpu")

    def gather(self, matrix: Tensor) -> Any:
        return _ByToken(matrix.contiguous())

    def project(self, rows: Any, projection: Projection, backward: bool = False) -> tuple[Tensor, Tensor | None]:
        (x, by_token), (weight, a, b, mask) = _operand(rows), projection
        nothing = x.new_empty(0, 0)
        factors = [nothing, nothing] if a is None else [each.to(x.dtype).contiguous() for each in (a, b.mT)]
        narrow = x.new_empty(len(self.tokens), 0 if a is None else a.shape[1])
        out = empty((len(self.tokens), weight.shape[2 if backward else 1]), x.dtype)
        source = source_of(weight.contiguous() if isinstance(weight, Tensor) else weight, x.dtype)
        assert source is not None  # as `fused_group` has checked
        first, second = factors[::-1] if backward else factors
        operands = *source, backward, first, second, nothing if mask is None else mask
        launch(_project(len(self.ranges), self.ranges, self.tokens, x, by_token, *operands, narrow, out))
        return out, None if a is None else narrow

    def write_outer(self, left: Any, right: Any, stack: Tensor, mask: Tensor | None = None) -> Tensor:
        lefts, rights = _operand(left), _operand(right)
        experts, outputs, inputs = len(self.ends), lefts[0].shape[1], rights[0].shape[1]
        if mask is None and inputs < min(outputs, PANEL_COLUMNS):  # such as LoRA's rank, which would not fill a tile
            return self.write_outer(right, left, stack).mT
        out, mask = empty((experts, outputs, inputs), stack.dtype), lefts[0].new_empty(0, 0) if mask is None else mask
        launch(_outer(experts * -(-outputs // _OUTER_ROWS), self.starts, self.tokens, *lefts, *rights, mask, out))
        return out

    def activate(self, both: Tensor, weights: Tensor) -> Tensor:
        out = empty((len(both), both.shape[1] // 2), both.dtype)
        launch(_activate(task_count(8 * both.numel(), len(both)), both, weights.float(), out))
        return out

    def activate_backward(self, both: Tensor, weights: Tensor, grad: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        both_grad, weights_grad = empty(both.shape, both.dtype), torch.empty_like(weights, dtype=torch.float32)
        tasks = task_count(8 * both.numel(), len(both))
        launch(_activate_backward(tasks, both.contiguous(), weights.float(), grad, both_grad, weights_grad))
        return grad, both_grad, weights_grad[:, 0].to(weights.dtype)


def _fits(projection: Projection, dtype: torch.dtype, shape: tuple[int, int, int]) -> bool:
    (weight, a, b, _), (experts, outputs, inputs) = projection, shape
    if weight.shape != shape or source_of(weight, dtype) is None:
        return False
    if a is None:
        return True
    shapes = (experts, a.shape[1], inputs), (experts, outputs, a.shape[1])
    return (a.shape, b.shape) == shapes and all(source_of(each, each.dtype) for each in (a, b))


def fused_group(x: Tensor, chosen: Tensor, first: Projection, second: Projection) -> FusedExperts | None:
    """The group of all experts, unless the kernels cannot take these operands or torch is faster."""
    experts, hidden, width = second.weight.shape
    if not (chosen.numel() and is_plain(x, x.dtype) and x.shape == (len(chosen), hidden)):
        return None
    if chosen.numel() > experts * token_limit(x.dtype, x.dtype):
        return None
    fits = _fits(first, x.dtype, (experts, 2 * width, hidden)) and _fits(second, x.dtype, (experts, hidden, width))
    return FusedExperts(chosen, experts) if fits else None
