"""Rows of a weight in the activations' dtype, whatever its format.

Each format has a reader: a stage that is called by its address, on the weight's bytes. So the stages that use a reader
are compiled once for all formats.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from mla_moe.modeling.kernels.cpu import buffers, simd
from mla_moe.modeling.kernels.cpu.emitter import LANES
from mla_moe.modeling.kernels.cpu.ggml_tiles import PANEL_GROUPS, PANEL_WIDTH, dequantized, unpack
from mla_moe.modeling.kernels.cpu.integers import GROUP
from mla_moe.modeling.kernels.cpu.matmul import task_range
from mla_moe.modeling.kernels.cpu.operands import DTYPES, task_count, weights
from mla_moe.modeling.kernels.cpu.stages import Call, Stage, call_stage, helper
from mla_moe.modeling.kernels.cpu.tape import launch, output
from mla_moe.modeling.kernels.cpu.tiles import load_int4, prefetch_row
from mla_moe.modeling.kernels.cpu.unpacking import FORMATS
from mla_moe.modeling.kernels.fp8 import BLOCK, LARGEST, BlockScaled
from mla_moe.modeling.kernels.ggml import GgmlWeight
from mla_moe.modeling.kernels.weights import QuantizedWeight, Weight

_ROWS_AHEAD = 2


# A reader fills `out` from row `first` on. `height` counts the rows of each matrix that has FP8 blocks of its own.
@Stage
def _read_plain(first: int, height: int, values: np.ndarray, _: np.ndarray, kind: Any, out: np.ndarray) -> None:
    weight = buffers.reinterpret(values, kind)
    for row in range(len(out)):
        for column in range(0, out.shape[1], LANES):
            simd.store(out, row, column, simd.load(weight, first + row, column))


@Stage
def _read_fp8(first: int, height: int, values: np.ndarray, scales: np.ndarray, kind: Any, out: np.ndarray) -> None:
    weight, factors, most = (
        buffers.reinterpret(values, np.int8),
        buffers.reinterpret(scales, kind),
        simd.splat(LARGEST**2),
    )
    for row in range(len(out)):
        part, within = divmod(first + row, height)
        block = part * -(-height // BLOCK) + within // BLOCK
        prefetch_row(weight, first + row + _ROWS_AHEAD)
        for column in range(0, out.shape[1], LANES):
            value = simd.load(weight, first + row, column)  # which reads a NaN as 480
            value = simd.where_less(most, value * value, simd.splat(np.nan), value)
            simd.store(out, row, column, value * simd.splat(factors[block, column // BLOCK]))


@Stage
def _read_int4(first: int, height: int, values: np.ndarray, scales: np.ndarray, kind: Any, out: np.ndarray) -> None:
    words, factors = buffers.reinterpret(values, np.int32), buffers.reinterpret(scales, kind)
    for row in range(len(out)):
        prefetch_row(words, first + row + _ROWS_AHEAD)
        for column in range(0, out.shape[1], LANES):
            simd.store(out, row, column, load_int4(words, factors, first + row, column))


@Stage
def _read_ggml(first: int, height: int, blocks: np.ndarray, _: np.ndarray, form: Any, out: np.ndarray) -> None:
    groups, buffer = out.shape[1] // GROUP, buffers.empty(PANEL_GROUPS, PANEL_WIDTH)
    for row in range(0, len(out), LANES):
        for start in range(0, groups, PANEL_GROUPS):
            panel = buffer[: min(PANEL_GROUPS, groups - start)]
            unpack(blocks, form, first + row, start, panel, LANES)
            for lane in range(min(LANES, len(out) - row)):
                for group in range(len(panel)):
                    for column in range(0, GROUP, LANES):
                        values = dequantized(form, panel, group, lane, column)
                        simd.store(out, row + lane, (start + group) * GROUP + column, values)


class Source(NamedTuple):
    """A weight as the stages take it. One that has no `reader` is read where it lies."""

    values: Tensor
    scales: Tensor
    reader: int
    height: int


def source_of(weight: Weight, dtype: torch.dtype) -> Source | None:
    """None unless `weight` can be read as `dtype`."""
    shape, parts = weight.shape, weight.parts if isinstance(weight, BlockScaled) else 1
    stored = weight.dtype if isinstance(weight, Tensor) else dtype
    if dtype not in DTYPES or stored not in DTYPES or not shape.numel() or not weights(weight, stored, shape, parts):
        return None
    tensors = (weight.detach(),) if isinstance(weight, Tensor) else weight.tensors
    values, scales, height = tensors[0].view(torch.uint8), tensors[-1].view(torch.uint8), shape[-2] // parts
    if isinstance(weight, Tensor):
        if stored is dtype:
            return Source(values, scales, 0, height)
        reader, kind = _read_plain, buffers.element(stored)
    elif isinstance(weight, GgmlWeight):
        reader, kind = _read_ggml, FORMATS[weight.kind]
    else:
        reader, kind = _read_fp8 if isinstance(weight, BlockScaled) else _read_int4, buffers.element(tensors[1].dtype)
    return Source(values, scales, reader.address(torch.uint8, torch.uint8, kind, dtype), height)


@helper
def read_rows(source: tuple[np.ndarray, np.ndarray, int, int], first: int, room: np.ndarray) -> np.ndarray:
    """A matrix that starts with rows `first` to `first + len(room)` of a `Source`. They are in `room`, or in place."""
    values, scales, reader, height = source
    if not reader:
        return buffers.reinterpret(values, room)[first:]
    call_stage(reader, first, height, (values, scales, room))
    return room


@Stage
def _dequantize(
    task: int, tasks: int, values: np.ndarray, scales: np.ndarray, reader: int, height: int, out: np.ndarray
) -> None:
    first, last = task_range(-(-len(out) // LANES), task, tasks)
    call_stage(reader, first * LANES, height, (values, scales, out[first * LANES : last * LANES]))


def dequantization(weight: QuantizedWeight, out: Tensor) -> Call | None:
    if weight.shape != out.shape or (source := source_of(weight, out.dtype)) is None:
        return None
    return _dequantize(task_count(8 * out.numel(), out.numel() // out.shape[-1] // LANES), *source, out)


def dequantize(weight: QuantizedWeight, dtype: torch.dtype) -> Tensor | None:
    if (call := dequantization(weight, out := output(weight.shape, dtype))) is None:
        return None
    launch(call)
    return out
