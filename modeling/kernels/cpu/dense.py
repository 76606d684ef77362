"""Projection, RMSNorm and RoPE."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mla_moe.modeling.kernels.cpu import simd
from mla_moe.modeling.kernels.cpu.elementwise import add_rows
from mla_moe.modeling.kernels.cpu.emitter import LANES
from mla_moe.modeling.kernels.cpu.ggml_operands import operand_for
from mla_moe.modeling.kernels.cpu.matmul import ROW_BLOCK, gemm, sums_buffer, task_range, token_block, token_limit
from mla_moe.modeling.kernels.cpu.operands import DTYPES, activations, readable, task_count, weights
from mla_moe.modeling.kernels.cpu.stages import Call, Stage, helper
from mla_moe.modeling.kernels.cpu.tape import constant, launch, output, scratch
from mla_moe.modeling.kernels.weights import Weight


@Stage
def _project(task: int, tasks: int, x: np.ndarray, weight: np.ndarray, scales: Any, bias: Any, out: np.ndarray) -> None:
    (first, last), block = task_range(len(weight), task, tasks), token_block(len(x), x)
    sums = sums_buffer(block)
    for start in range(0, len(x), block):
        own = x[start : start + block]
        for row in range(first, last, ROW_BLOCK):
            end = min(last, row + ROW_BLOCK)
            gemm(own, weight, scales, row, end, sums)
            target = out[start:, row:end]
            for token in range(len(own)):
                for column in range(0, end - row, LANES):
                    values = simd.load(sums, token, column)
                    if bias is not None:
                        values += simd.load(bias, 0, row + column)
                    simd.store(target, token, column, values)


def projection(x: Tensor, weight: Tensor, scales: Any, bias: Tensor | None, out: Tensor) -> Call:
    streamed = weight.dtype is torch.uint8 and len(x) == 1
    return _project(task_count(x.numel() * len(weight), len(weight) // 8, streamed), x, weight, scales, bias, out)


def linear(x: Tensor, weight: Weight, bias: Tensor | None) -> Tensor | None:
    outputs, inputs = shape = weight.shape
    rows, matrix = activations(x, inputs), weights(weight, x.dtype, shape)
    if rows is None or matrix is None or x.numel() // inputs > token_limit(x.dtype, matrix[0].dtype):
        return None
    if bias is not None and not (readable(x.dtype, bias) and bias.shape == (outputs,)):
        return None
    out = output((*x.shape[:-1], outputs), x.dtype)
    operand, quantizing = operand_for(matrix, rows)
    launch(*quantizing, projection(operand, *matrix, bias, out))
    return out


def add_low_rank(base: Tensor, x: Tensor, a: Tensor, b: Tensor, scale: float) -> Tensor | None:
    (rank, inputs), outputs = a.shape, len(b)
    rows, bases = activations(x, inputs), activations(base, outputs)
    if rows is None or bases is None or x.shape[:-1] != base.shape[:-1] or b.shape != (outputs, rank):
        return None
    if not (rank and a.dtype in DTYPES and readable(a.dtype, a, b)):
        return None
    tokens, out = x.numel() // inputs, output(base.shape, base.dtype)
    low_rank = scratch("low rank", (tokens, rank), torch.float32)
    delta = scratch("delta", (tokens, outputs), torch.float32)
    launch(
        projection(rows, a, None, None, low_rank),
        projection(low_rank, constant(b * scale), None, None, delta),
        add_rows(task_count(base.numel(), tokens), bases, delta, out),
    )
    return out


@Stage
def _normalize(task: int, tasks: int, x: np.ndarray, weight: np.ndarray, eps: float, out: np.ndarray) -> None:
    width = x.shape[1]
    for token in range(*task_range(len(x), task, tasks)):
        squares = simd.splat(0)
        for column in range(0, width, LANES):
            values = simd.load(x, token, column)
            squares += values * values
        scale = simd.splat(1 / math.sqrt(simd.total(squares) / width + eps))
        for column in range(0, width, LANES):
            simd.store(out, token, column, simd.load(x, token, column) * scale * simd.load(weight, 0, column))


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor | None:
    width = weight.numel()
    if (rows := activations(x, width)) is None or weight.ndim != 1 or not readable(x.dtype, weight):
        return None
    out = output(x.shape, x.dtype)
    launch(_normalize(task_count(x.numel(), x.numel() // width), rows, weight, float(eps), out))
    return out


@helper
def rotate_row(x: np.ndarray, row: int, angles: np.ndarray, position: int, interleaved: int, out: np.ndarray) -> None:
    pairs = angles.shape[1] // 2
    start = x.shape[1] - 2 * pairs
    simd.copy_row(x, row, out, row)
    if interleaved:
        for pair in range(pairs):
            out[row, start + pair] = x[row, start + 2 * pair]
            out[row, start + pairs + pair] = x[row, start + 2 * pair + 1]
    firsts, seconds = out[:, start : start + pairs], out[:, start + pairs :]
    for pair in range(0, pairs, LANES):
        first, second = simd.load(firsts, row, pair), simd.load(seconds, row, pair)
        cos, sin = simd.load(angles, position, pair), simd.load(angles, position, pairs + pair)
        simd.store(firsts, row, pair, first * cos - second * sin)
        simd.store(seconds, row, pair, second * cos + first * sin)


@Stage
def _rotate(
    task: int,
    tasks: int,
    query: np.ndarray,
    key: np.ndarray,
    angles: np.ndarray,
    interleaved: int,
    query_out: np.ndarray,
    key_out: np.ndarray,
) -> None:
    heads = len(query) // max(1, len(key))
    for token in range(*task_range(len(key), task, tasks)):
        for row in range(token * heads, (token + 1) * heads):
            rotate_row(query, row, angles, token % len(angles), interleaved, query_out)
        rotate_row(key, token, angles, token % len(angles), interleaved, key_out)


def rotate(query: Tensor, key: Tensor, rotation: Tensor, interleaved: bool) -> tuple[Tensor, Tensor] | None:
    (batch, tokens, _, width), (rows, positions, rope) = query.shape, rotation.shape
    queries, keys, angles = activations(query, width), activations(key, rope), activations(rotation, rope)
    if queries is None or keys is None or angles is None or (key.dtype, angles.dtype) != (query.dtype, torch.float32):
        return None
    if key.shape != (batch, tokens, rope) or positions != tokens or rows not in (1, batch) or rope > width:
        return None
    outs = output(query.shape, query.dtype), output(key.shape, key.dtype)
    launch(_rotate(task_count(4 * query.numel(), batch * tokens), queries, keys, angles, interleaved, *outs))
    return outs
