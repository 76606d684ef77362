"""LoRA with an adapter for each row. The base's matmuls take the whole batch, and each token then adds its update."""

from typing import Any

import numpy as np
import torch
from numba import types
from numba.extending import intrinsic
from torch import Tensor

from mla_moe.modeling.kernels.cpu import buffers, simd
from mla_moe.modeling.kernels.cpu.emitter import FLOATS, I64, LANES, Emitter, lowered
from mla_moe.modeling.kernels.cpu.experts import END, EXPERT, START, expert_matmul, gather, project_down, sort_by_expert
from mla_moe.modeling.kernels.cpu.ggml_operands import operand_for
from mla_moe.modeling.kernels.cpu.matmul import ROW_BLOCK, gemm, sums_buffer, task_range, token_block, token_limit
from mla_moe.modeling.kernels.cpu.operands import DTYPES, activations, gate_and_up, readable, task_count, weights
from mla_moe.modeling.kernels.cpu.stages import Stage, helper
from mla_moe.modeling.kernels.cpu.tape import launch, output, scratch
from mla_moe.modeling.kernels.cpu.tiles import Accumulators, prefetch
from mla_moe.modeling.kernels.mixed_lora import Factors, RowAdapters
from mla_moe.modeling.kernels.weights import Weight

_TILE = 8 * LANES  # enough sums at once to hide the latency of each


@Stage
def _copy(task: int, tasks: int, source: np.ndarray, target: np.ndarray) -> None:
    for row in range(*task_range(len(source), task, tasks)):
        simd.copy_row(source, row, target, row)


def concatenate(*parts: Tensor) -> Tensor | None:
    dtype, shape = parts[0].dtype, parts[0].shape[1:]
    if dtype not in (*DTYPES, torch.int64) or not (shape and readable(dtype, *parts)):
        return None
    if any(part.shape[1:] != shape for part in parts):
        return None
    sizes = list(map(len, parts))
    out = output((sum(sizes), *shape), dtype)
    launch(*(_copy(1, part, place) for part, place in zip(parts, out.split(sizes), strict=True)))
    return out


@intrinsic
def _expand_tile(_: Any, narrow: Any, b: Any, column: Any, out: Any) -> Any:
    """`out[0] = narrow[0] @ b`, for the `_TILE` columns from `column` on. It fetches the next ones meanwhile."""

    def emit(e: Emitter, narrow: Any, b: Any, column: Any, out: Any) -> None:
        columns = [e.offset(column, offset) for offset in range(0, _TILE, LANES)]
        sums = Accumulators(e, [FLOATS(None)] * len(columns))
        with e.loop(e.builder.extract_value(b.shape, 0), 1) as row:
            for each in columns[::2]:
                prefetch(e, b, row, e.offset(each, _TILE))
            factor = e.splat(e.builder.load(e.address(narrow, I64(0), row)))
            sums.accumulate([factor], [e.to_fp32(e.read(b, row, each, LANES, full=True)) for each in columns])
        for each, values in zip(columns, sums.values(), strict=True):
            e.write(out, I64(0), each, values, full=True)

    return lowered(types.none, [narrow, b, types.int64, out], emit)


@helper
def _work_buffer(outputs: int) -> np.ndarray:
    return buffers.empty(2, max(outputs, ROW_BLOCK + 4))


@helper
def _add_update(
    x: np.ndarray,  # one row, as are `base` and `out`
    a: np.ndarray,
    b: np.ndarray,
    index: int,
    rank: int,
    weight: float,
    work: np.ndarray,  # from `_work_buffer`
    base: np.ndarray,
    out: np.ndarray,
) -> None:
    """`out = base + weight * x @ a.T @ b`, with the factors at `index` of their stacks."""
    first, width = index * rank, out.shape[1]
    narrow, update, own = work[:1], work[1:], b[first : first + rank]
    gemm(x, a, None, first, first + rank, narrow)
    for column in range(0, width - _TILE + 1, _TILE):
        _expand_tile(narrow, own, column, update)
    for column in range(width - width % _TILE, width, LANES):
        total = simd.splat(0)
        for row in range(rank):
            total += simd.splat(narrow[0, row]) * simd.load(own, row, column)
        simd.store(update, 0, column, total)
    for column in range(0, width, LANES):
        simd.store(out, 0, column, simd.load(base, 0, column) + simd.splat(weight) * simd.load(update, 0, column))


@Stage
def _add_updates(
    task: int,
    tasks: int,
    x: np.ndarray,
    numbers: np.ndarray,
    a: np.ndarray,
    b: np.ndarray,
    rank: int,
    base: np.ndarray,
    out: np.ndarray,
) -> None:
    work, per_row = _work_buffer(out.shape[1]), len(x) // numbers.size
    for token in range(*task_range(len(x), task, tasks)):
        number, end = numbers[0, token // per_row], token + 1
        if number > 0:
            _add_update(x[token:end], a, b, number - 1, rank, 1.0, work, base[token:end], out[token:end])
        else:
            simd.copy_row(base, token, out, token)


def _fit(factors: Factors, x: Tensor, adapters: RowAdapters, *sizes: int) -> bool:
    """`sizes` are the count of experts, if these are theirs, then the inputs and the outputs."""
    (a, b), (*experts, inputs, outputs), numbers = factors, sizes, adapters.numbers.tolist()
    shape = len(a), *experts, a.shape[-2]
    if a.shape != (*shape, inputs) or b.shape != (*shape, outputs) or not 0 < shape[-1] <= ROW_BLOCK:
        return False
    return readable(x.dtype, a, b) and len(x) % len(numbers) == 0 and 0 <= min(numbers) <= max(numbers) <= len(a)


def add_mixed_lora(base: Tensor, x: Tensor, adapters: RowAdapters, factors: Factors) -> Tensor | None:
    inputs, outputs, rank = x.shape[-1], base.shape[-1], factors.a.shape[-2]
    rows, bases = activations(x, inputs), activations(base, outputs)
    if rows is None or bases is None or x.shape[:-1] != base.shape[:-1]:
        return None
    if not _fit(factors, x, adapters, inputs, outputs):
        return None
    out, tasks = output(base.shape, base.dtype), task_count(rank * (x.numel() + base.numel()), x.numel() // inputs)
    launch(_add_updates(tasks, rows, adapters.numbers, *factors, rank, bases, out))
    return out


@Stage
def _project_up(
    task: int,
    tasks: int,
    x: np.ndarray,
    groups: np.ndarray,
    order: np.ndarray,
    stack: np.ndarray,
    scales: Any,
    parts: int,
    part: int,
    out: np.ndarray,  # [choices, width], sorted by expert
) -> None:
    """Each choice's gate or up from the base alone. It is this `part` of the `parts` that an expert has in `stack`."""
    width, sums, used = out.shape[1], sums_buffer(len(out)), 0
    for group in range(len(groups)):
        used += groups[group, END] > 0
    first, last = task_range(used * width, task, tasks)
    for group in range(first // width, -(-last // width)):
        matrix, start, end = groups[group, EXPERT] * parts + part, groups[group, START], groups[group, END]
        block, stop = token_block(end - start, x), min(width, last - group * width)
        for choice in range(start, end, block):
            own = gather(x, order[:, choice : min(end, choice + block)], len(out) // len(x))
            for row in range(max(0, first - group * width), stop, ROW_BLOCK):
                target = out[choice:, row : min(stop, row + ROW_BLOCK)]
                expert_matmul(own, stack, scales, matrix, width, row, row + target.shape[1], sums)
                for token in range(len(own)):
                    for column in range(0, target.shape[1], LANES):
                        simd.store(target, token, column, simd.load(sums, token, column))


@helper
def _factors_of(choice: int, chosen: np.ndarray, numbers: np.ndarray, experts: int) -> int:
    """Where the factors of a choice's adapter and expert are. Without an adapter, this is negative."""
    token, slot = divmod(choice, chosen.shape[1])
    return (numbers[0, token // (len(chosen) // numbers.size)] - 1) * experts + chosen[token, slot]


@Stage
def _activate_updated(
    task: int,
    tasks: int,
    x: np.ndarray,
    chosen: np.ndarray,
    order: np.ndarray,
    numbers: np.ndarray,
    experts: int,
    a: np.ndarray,
    b: np.ndarray,
    rank: int,
    both: np.ndarray,
    out: np.ndarray,
) -> None:
    work, gate, up = _work_buffer(both.shape[1]), both[:, : out.shape[1]], both[:, out.shape[1] :]
    for place in range(*task_range(len(out), task, tasks)):
        index = _factors_of(order[0, place], chosen, numbers, experts)
        if index >= 0:
            token, own = order[0, place] // chosen.shape[1], both[place : place + 1]
            _add_update(x[token : token + 1], a, b, index, rank, 1.0, work, own, own)
        for column in range(0, out.shape[1], LANES):
            simd.store(out, place, column, simd.silu(simd.load(gate, place, column)) * simd.load(up, place, column))


@Stage
def _add_down_updates(
    task: int,
    tasks: int,
    activated: np.ndarray,
    chosen: np.ndarray,
    order: np.ndarray,
    numbers: np.ndarray,
    experts: int,
    a: np.ndarray,
    b: np.ndarray,
    rank: int,
    gates: np.ndarray,
    out: np.ndarray,
) -> None:
    """A task takes some tokens, and goes through their choices by expert, so that it reads each factor once."""
    first, last = task_range(len(out), task, tasks)
    work, totals = _work_buffer(out.shape[1]), buffers.zeros(last - first, out.shape[1])
    for place in range(len(activated)):
        token, slot = divmod(order[0, place], chosen.shape[1])
        index = _factors_of(order[0, place], chosen, numbers, experts) if first <= token < last else -1
        if index >= 0:
            own, gate = totals[token - first : token - first + 1], np.float64(gates[token, slot])
            _add_update(activated[place : place + 1], a, b, index, rank, gate, work, own, own)
    for token in range(first, last):
        for column in range(0, out.shape[1], LANES):
            simd.store(out, token, column, simd.load(out, token, column) + simd.load(totals, token - first, column))


def mixed_experts(
    x: Tensor,
    chosen: Tensor,
    gates: Tensor,
    gate_up: Weight,
    down: Weight,
    adapters: RowAdapters,
    gate_up_factors: Factors,
    down_factors: Factors,
) -> Tensor | None:
    (experts, hidden, width), tokens, choices = down.shape, len(x), chosen.numel()
    first, second = gate_and_up(gate_up, x.dtype, (experts, width, hidden)), weights(down, x.dtype, down.shape)
    if first is None or second is None or not 0 < choices <= experts * token_limit(x.dtype, second[0].dtype):
        return None
    is_routed = readable(torch.int64, chosen) and readable(torch.float32, gates) and gates.shape == chosen.shape
    if not (is_routed and x.dtype in DTYPES and readable(x.dtype, x) and x.shape == (len(chosen), hidden)):
        return None
    if not (_fit(gate_up_factors, x, adapters, experts, hidden, 2 * width) and width):
        return None
    if not _fit(down_factors, x, adapters, experts, width, hidden):
        return None
    gate, up, parts = first
    groups, order = scratch("groups", (experts, 3), torch.int64), scratch("order", (choices,), torch.int64)
    both, activated = scratch("both", (choices, 2 * width), x.dtype), scratch("activated", (choices, width), x.dtype)
    (rows, quantizing_x), (narrow_rows, quantizing_activated) = operand_for(gate, x), operand_for(second, activated)
    out, work = output(x.shape, x.dtype), choices * hidden * width
    updates = [
        (chosen, order, adapters.numbers, experts, a, b, a.shape[-2]) for a, b in (gate_up_factors, down_factors)
    ]
    update_work = choices * (hidden + width) * down_factors.a.shape[-2]
    up_tasks = task_count(work, choices * width // 8)
    down_tasks = task_count(work, max(torch.get_num_threads(), hidden // 256))
    launch(
        sort_by_expert(1, chosen, groups, order),
        *quantizing_x,
        _project_up(up_tasks, rows, groups, order, *gate, parts, 0, both[:, :width]),
        _project_up(up_tasks, rows, groups, order, *up, parts, parts - 1, both[:, width:]),
        _activate_updated(task_count(update_work, choices), x, *updates[0], both, activated),
        *quantizing_activated,
        project_down(down_tasks, narrow_rows, activated, groups, order, gates, *second, None, None, out),
        _add_down_updates(task_count(update_work, tokens), activated, *updates[1], gates, out),
    )
    return out
