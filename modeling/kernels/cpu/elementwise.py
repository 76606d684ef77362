"""Elementwise ops and copies. torch is as fast at these, but a tape cannot record torch's ops."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from mla_moe.modeling.kernels.cpu import simd
from mla_moe.modeling.kernels.cpu.emitter import LANES
from mla_moe.modeling.kernels.cpu.matmul import task_range
from mla_moe.modeling.kernels.cpu.operands import activations, is_plain, readable, task_count
from mla_moe.modeling.kernels.cpu.stages import Stage
from mla_moe.modeling.kernels.cpu.tape import launch, output
from mla_moe.modeling.kernels.metadata import AttentionMetadata


@Stage
def add_rows(task: int, tasks: int, left: np.ndarray, right: np.ndarray, out: np.ndarray) -> None:
    for row in range(*task_range(len(out), task, tasks)):
        for column in range(0, out.shape[1], LANES):
            simd.store(out, row, column, simd.load(left, row, column) + simd.load(right, row, column))


@Stage
def _gate(task: int, tasks: int, gate: np.ndarray, up: np.ndarray, out: np.ndarray) -> None:
    for row in range(*task_range(len(out), task, tasks)):
        for column in range(0, out.shape[1], LANES):
            simd.store(out, row, column, simd.silu(simd.load(gate, row, column)) * simd.load(up, row, column))


@Stage
def _join(task: int, tasks: int, left: np.ndarray, right: np.ndarray, out: np.ndarray) -> None:
    for row in range(*task_range(len(out), task, tasks)):
        simd.copy_row(left, row, out[:, : left.shape[1]], row)
        simd.copy_row(right, row, out[:, left.shape[1] :], row)


def _binary_op(stage: Stage, left: Tensor, right: Tensor, width_factor: int) -> Tensor | None:
    width = left.shape[-1]
    lefts, rights = activations(left, width), activations(right, width)
    if lefts is None or rights is None or left.shape != right.shape or left.dtype != right.dtype:
        return None
    out = output((*left.shape[:-1], width_factor * width), left.dtype)
    launch(stage(task_count(left.numel(), left.numel() // width), lefts, rights, out))
    return out


def add(left: Tensor, right: Tensor) -> Tensor | None:
    return _binary_op(add_rows, left, right, 1)


def gated(gate: Tensor, up: Tensor) -> Tensor | None:
    return _binary_op(_gate, gate, up, 1)


def join(left: Tensor, right: Tensor) -> Tensor | None:
    return _binary_op(_join, left, right, 2)


@Stage
def _scale(task: int, tasks: int, x: np.ndarray, factors: Any, factor: float, out: np.ndarray) -> None:
    for row in range(*task_range(len(out), task, tasks)):
        own = simd.splat(factor if factors is None else factors[row % len(factors), 0])
        for column in range(0, out.shape[1], LANES):
            simd.store(out, row, column, simd.load(x, row, column) * own)


def scale(x: Tensor, factor: Tensor | float) -> Tensor | None:
    if (rows := activations(x, width := x.shape[-1])) is None:
        return None
    factors: tuple[Tensor | None, float]
    if not isinstance(factor, Tensor):
        factors = None, float(factor)
    elif is_plain(factor, torch.float32) and factor.shape in ((*x.shape[:-1], 1), (1, *x.shape[1:-1], 1)):
        factors = factor.reshape(-1, 1), 1.0
    else:
        return None
    out = output(x.shape, x.dtype)
    launch(_scale(task_count(x.numel(), x.numel() // width), rows, *factors, out))
    return out


@Stage
def _store(task: int, tasks: int, new: np.ndarray, slots: np.ndarray, past: np.ndarray, pool: np.ndarray) -> None:
    queries = len(new) // len(slots)
    for token in range(*task_range(len(new), task, tasks)):
        row = token // queries
        position = past[0, row] + token % queries
        if not (0 <= position < slots.shape[1] and 0 <= slots[row, position] < len(pool)):
            raise IndexError("A token has no slot in the cache.")
        simd.copy_row(new, token, pool, slots[row, position])


def store(pool: Tensor, new: Tensor, metadata: AttentionMetadata) -> Tensor | None:
    slots, past, rows = metadata.slots, metadata.past, activations(new, pool.shape[1])
    if rows is None or slots is None or not isinstance(past, Tensor) or not readable(new.dtype, pool):
        return None
    if not readable(torch.int64, slots, past) or not len(new) == len(slots) == len(past) > 0:
        return None
    launch(_store(task_count(new.numel(), len(new) * new.shape[1]), rows, slots, past, pool))
    return pool
