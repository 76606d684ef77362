"""SwiGLU experts. Tokens are grouped by expert, so each chosen expert is read once. An MLP is a single expert."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from mla_moe.modeling.kernels.cpu import buffers, simd
from mla_moe.modeling.kernels.cpu.emitter import LANES
from mla_moe.modeling.kernels.cpu.ggml_operands import operand_for
from mla_moe.modeling.kernels.cpu.matmul import (
    ROW_BLOCK,
    gemm,
    scales_of,
    sums_buffer,
    task_range,
    token_block,
    token_limit,
)
from mla_moe.modeling.kernels.cpu.operands import (
    DTYPES,
    Matrix,
    activations,
    gate_and_up,
    readable,
    task_count,
    weights,
)
from mla_moe.modeling.kernels.cpu.stages import Stage, helper
from mla_moe.modeling.kernels.cpu.tape import launch, output, scratch
from mla_moe.modeling.kernels.experts import LowRank
from mla_moe.modeling.kernels.ggml import GgmlWeight
from mla_moe.modeling.kernels.weights import Weight

# The columns of a table of groups: an expert, and its range among the choices sorted by expert. Spare rows are empty.
_EXPERT, _START, _END = range(3)
_Lora = tuple[Tensor | None, Tensor | None]
_NO_LORA = None, None


@Stage
def _group(task: int, tasks: int, chosen: np.ndarray, groups: np.ndarray, order: np.ndarray) -> None:
    """Sort the (token, expert) pairs by expert, with a counting sort. `order` gets their indices in `chosen`."""
    cursors = buffers.zeros_like(1, len(groups), groups)
    for choice in range(chosen.size):
        expert = chosen[choice // chosen.shape[1], choice % chosen.shape[1]]
        if not 0 <= expert < len(groups):
            raise IndexError("A token was routed to an expert that does not exist.")
        cursors[0, expert] += 1
    used = start = 0
    for expert in range(len(groups)):
        groups[expert, _START] = groups[expert, _END] = 0
        end = start + cursors[0, expert]
        if end > start:
            groups[used, _EXPERT], groups[used, _START], groups[used, _END] = expert, start, end
            used += 1
        cursors[0, expert], start = start, end
    for choice in range(chosen.size):
        expert = chosen[choice // chosen.shape[1], choice % chosen.shape[1]]
        order[0, cursors[0, expert]] = choice
        cursors[0, expert] += 1


@Stage
def _one_group(task: int, tasks: int, groups: np.ndarray, order: np.ndarray, gates: np.ndarray) -> None:
    groups[0, _EXPERT], groups[0, _START], groups[0, _END] = 0, 0, len(gates)
    for token in range(len(gates)):
        order[0, token], gates[token, 0] = token, 1


@helper
def _expert_matmul(
    x: np.ndarray, stack: np.ndarray, scales: Any, index: int, rows: int, first: int, last: int, sums: np.ndarray
) -> None:
    """`gemm` with matrix `index` of a stack of matrices that have `rows` rows each."""
    gemm(x, stack[index * rows : (index + 1) * rows], scales_of(stack, scales, index, rows), first, last, sums)


@helper
def _add_lora(
    x: np.ndarray, a: Any, b: Any, expert: int, index: int, rows: int, first: int, last: int, sums: np.ndarray
) -> None:
    """Add an expert's LoRA update, if it has one, to the `sums` of `_expert_matmul`."""
    if a is not None:
        rank, low_rank, delta = b.shape[1], sums_buffer(len(x)), sums_buffer(len(x))
        _expert_matmul(x, a, None, expert, rank, np.int64(0), rank, low_rank)
        _expert_matmul(low_rank[: len(x), :rank], b, None, index, rows, first, last, delta)
        for token in range(len(x)):
            for column in range(0, last - first, LANES):
                simd.store(sums, token, column, simd.load(sums, token, column) + simd.load(delta, token, column))


@helper
def _gather(x: np.ndarray, choices: np.ndarray, top_k: int) -> np.ndarray:
    gathered = buffers.empty_like(choices.shape[1], x.shape[1], x)
    for index in range(len(gathered)):
        simd.copy_row(x, choices[0, index] // top_k, gathered, index)
    return gathered


@Stage
def _activate(
    task: int,
    tasks: int,
    x: np.ndarray,
    lora_x: np.ndarray,  # as it came, where `x` may be quantized
    groups: np.ndarray,
    order: np.ndarray,
    gate: np.ndarray,
    gate_scales: Any,
    up: np.ndarray,
    up_scales: Any,
    a: Any,
    b: Any,
    parts: int,  # 2 where each expert's gate and up lie in one stack
    out: np.ndarray,
) -> None:
    width, top_k, used = out.shape[1], len(out) // len(x), 0
    while used < len(groups) and groups[used, _END]:
        used += 1
    first, last = task_range(used * width, task, tasks)
    for group in range(first // width, -(-last // width)):
        expert, start, end = groups[group, _EXPERT], groups[group, _START], groups[group, _END]
        block, stop = token_block(end - start, x), min(width, last - group * width)
        gate_out, up_out = sums_buffer(block), sums_buffer(block)
        for choice in range(start, end, block):
            choices = order[:, choice : min(end, choice + block)]
            own = _gather(x, choices, top_k)
            lora_own = lora_x if a is None else _gather(lora_x, choices, top_k)
            for row in range(max(0, first - group * width), stop, ROW_BLOCK):
                row_end = min(stop, row + ROW_BLOCK)
                _expert_matmul(own, gate, gate_scales, expert * parts, width, row, row_end, gate_out)
                _add_lora(lora_own, a, b, expert, 2 * expert, width, row, row_end, gate_out)
                _expert_matmul(own, up, up_scales, (expert + 1) * parts - 1, width, row, row_end, up_out)
                _add_lora(lora_own, a, b, expert, 2 * expert + 1, width, row, row_end, up_out)
                target = out[choice:, row:row_end]
                for token in range(len(own)):
                    for column in range(0, row_end - row, LANES):
                        value = simd.silu(simd.load(gate_out, token, column)) * simd.load(up_out, token, column)
                        simd.store(target, token, column, value)


@Stage
def _project_down(
    task: int,
    tasks: int,
    activated: np.ndarray,
    lora_x: np.ndarray,
    groups: np.ndarray,
    order: np.ndarray,
    gates: np.ndarray,
    down: np.ndarray,
    scales: Any,
    a: Any,
    b: Any,
    out: np.ndarray,
) -> None:
    """The down projection and the weighted sum. A task takes some columns of all experts, so no output is stored."""
    (tokens, hidden), top_k = out.shape, gates.shape[1]
    first, last = task_range(hidden, task, tasks)
    totals, sums = buffers.zeros(tokens, last - first), sums_buffer(len(activated))
    for group in range(len(groups)):
        expert, start, end = groups[group, _EXPERT], groups[group, _START], groups[group, _END]
        if start == end:
            break
        block = token_block(end - start, activated)
        for choice in range(start, end, block):
            own = activated[choice : min(end, choice + block)]
            lora_own = lora_x[choice : choice + len(own)]
            for row in range(first, last, ROW_BLOCK):
                row_end = min(last, row + ROW_BLOCK)
                _expert_matmul(own, down, scales, expert, hidden, row, row_end, sums)
                _add_lora(lora_own, a, b, expert, expert, hidden, row, row_end, sums)
                target = totals[:, row - first : row_end - first]
                for index in range(len(own)):
                    token, slot = divmod(order[0, choice + index], top_k)
                    gate = simd.splat(gates[token, slot])
                    for column in range(0, row_end - row, LANES):
                        added = gate * simd.load(sums, index, column)
                        simd.store(target, token, column, simd.load(target, token, column) + added)
    result = out[:, first:last]
    for token in range(tokens):
        for column in range(0, last - first, LANES):
            simd.store(result, token, column, simd.load(totals, token, column))


def _experts(
    x: Tensor,
    routing: tuple[Tensor, Tensor] | None,
    gate_up: tuple[Matrix, Matrix, int],
    down: Matrix,
    loras: tuple[_Lora, _Lora],
    shape: tuple[int, ...],
    width: int,
) -> Tensor:
    (gate, up, parts), hidden = gate_up, shape[-1]
    out, tokens = output(shape, x.dtype), x.numel() // hidden
    if not tokens:
        return out
    experts, choices = (1, tokens) if routing is None else (len(down[0]), routing[0].numel())
    groups, order = scratch("groups", (experts, 3), torch.int64), scratch("order", (choices,), torch.int64)
    activated, work = scratch("activated", (choices, width), x.dtype), choices * hidden * width
    gates = scratch("gates", (tokens, 1), torch.float32) if routing is None else routing[1]
    streamed = tokens == 1 and gate[0].dtype is torch.uint8
    first_tasks = task_count(2 * work, choices * width // 8, streamed)
    second_tasks = task_count(work, max(torch.get_num_threads(), hidden // 256), streamed)
    (first, quantizing_first), (second, quantizing_second) = operand_for(gate, x), operand_for(down, activated)
    launch(
        _one_group(1, groups, order, gates) if routing is None else _group(1, routing[0], groups, order),
        *quantizing_first,
        _activate(first_tasks, first, x, groups, order, *gate, *up, *loras[0], parts, activated),
        *quantizing_second,
        _project_down(second_tasks, second, activated, groups, order, gates, *down, *loras[1], out),
    )
    return out


def swiglu(x: Tensor, gate: Weight, up: Weight, down: Weight) -> Tensor | None:
    width, hidden = shape = gate.shape
    gates, ups, downs = weights(gate, x.dtype, shape), weights(up, x.dtype, shape), weights(down, x.dtype, shape[::-1])
    if (rows := activations(x, hidden)) is None or gates is None or ups is None or downs is None or not width:
        return None
    if x.numel() // hidden > token_limit(x.dtype, gates[0].dtype):
        return None
    if isinstance(gate, GgmlWeight) != isinstance(up, GgmlWeight):  # they share their input
        return None
    return _experts(rows, None, (gates, ups, 1), downs, (_NO_LORA, _NO_LORA), x.shape, width)


def _factors(lora: LowRank | None, experts: int, outputs: int, inputs: int) -> _Lora | None:
    if lora is None:
        return _NO_LORA
    (a, b, dropout), rank = lora, lora.a.shape[1]
    fits = a.shape == (experts, rank, inputs) and b.shape == (experts, outputs, rank) and 0 < rank <= ROW_BLOCK
    return (a, b) if fits and not dropout and a.dtype in DTYPES and readable(a.dtype, a, b) else None


def routed_experts(x: Tensor, chosen: Tensor, gates: Tensor, gate_up: Weight, down: Weight) -> Tensor | None:
    return adapted_experts(x, chosen, gates, gate_up, down, None, None)


def adapted_experts(
    x: Tensor,
    chosen: Tensor,
    gates: Tensor,
    gate_up: Weight,
    down: Weight,
    gate_up_change: LowRank | None,
    down_change: LowRank | None,
) -> Tensor | None:
    (tokens, top_k), (experts, hidden, width) = chosen.shape, down.shape
    stack = gate_and_up(gate_up, x.dtype, (experts, width, hidden))
    rows, downs = activations(x, hidden), weights(down, x.dtype, (experts, hidden, width))
    if rows is None or stack is None or downs is None or x.shape != (tokens, hidden) or gates.shape != chosen.shape:
        return None
    if not (width and top_k and readable(torch.int64, chosen) and readable(torch.float32, gates)):
        return None
    if tokens * top_k > experts * token_limit(x.dtype, stack[0][0].dtype):
        return None
    first, second = _factors(gate_up_change, experts, 2 * width, hidden), _factors(down_change, experts, hidden, width)
    if first is None or second is None:
        return None
    return _experts(rows, (chosen, gates), stack, downs, (first, second), x.shape, width)
