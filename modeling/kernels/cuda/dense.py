"""Projection, RMSNorm and RoPE."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from mla_moe.modeling.kernels.cuda.formats import matrix_of, readable
from mla_moe.modeling.kernels.cuda.gemv import project
from mla_moe.modeling.kernels.weights import Weight

_MAX_NORM_WIDTH = 16384


def linear(x: Tensor, weight: Weight, bias: Tensor | None) -> Tensor | None:
    outputs, inputs = shape = weight.shape
    if not x.numel() == x.shape[-1] == inputs or (matrix := matrix_of(weight, x, shape)) is None:
        return None
    if bias is not None and not (readable(x, bias) and bias.shape == (outputs,)):
        return None
    return project(x, matrix, bias, x.dtype)


@triton.jit
def _rms_norm(
    x: tl.tensor, weight: tl.tensor, out: tl.tensor, eps: float, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    columns = tl.arange(0, BLOCK)
    inside, places = columns < WIDTH, tl.program_id(0).to(tl.int64) * WIDTH + columns
    values, gains = tl.load(x + places, inside, 0.0).to(tl.float32), tl.load(weight + columns, inside).to(tl.float32)
    tl.store(out + places, values * tl.rsqrt(tl.sum(values * values) / WIDTH + eps) * gains, inside)


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor | None:
    width, x = x.shape[-1], x.contiguous()
    if weight.shape != (width,) or width > _MAX_NORM_WIDTH or not readable(x, x, weight):
        return None
    out = torch.empty_like(x)
    _rms_norm[(x.numel() // width,)](x, weight, out, eps, width, triton.next_power_of_2(width))
    return out


@triton.jit
def _turn(
    x: tl.tensor,
    out: tl.tensor,
    rotation: tl.tensor,
    PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    pairs = tl.arange(0, BLOCK)
    inside = pairs < PAIRS
    cos, sin = tl.load(rotation + pairs, inside), tl.load(rotation + PAIRS + pairs, inside)
    first = tl.load(x + (2 * pairs if INTERLEAVED else pairs), inside).to(tl.float32)
    second = tl.load(x + (2 * pairs + 1 if INTERLEAVED else PAIRS + pairs), inside).to(tl.float32)
    tl.store(out + pairs, first * cos - second * sin, inside)
    tl.store(out + PAIRS + pairs, second * cos + first * sin, inside)


@triton.jit(do_not_specialize=["positions"])
def _rotate(
    query: tl.tensor,
    key: tl.tensor,
    rotation: tl.tensor,
    query_out: tl.tensor,
    key_out: tl.tensor,
    positions: int,
    HEADS: tl.constexpr,
    NOPE: tl.constexpr,
    ROPE: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    angles = rotation + token % positions * ROPE
    if head == HEADS:
        _turn(key + token * ROPE, key_out + token * ROPE, angles, ROPE // 2, INTERLEAVED, BLOCK)
    else:
        start, columns = (token * HEADS + head) * (NOPE + ROPE), tl.arange(0, BLOCK)
        unturned = tl.load(query + start + columns, columns < NOPE)
        _turn(query + start + NOPE, query_out + start + NOPE, angles, ROPE // 2, INTERLEAVED, BLOCK)
        tl.store(query_out + start + columns, unturned, columns < NOPE)


def rotate(query: Tensor, key: Tensor, rotation: Tensor, interleaved: bool) -> tuple[Tensor, Tensor] | None:
    query, key = query.contiguous(), key.contiguous()
    (batch, tokens, heads, width), (rows, positions, rope) = query.shape, rotation.shape
    if not (readable(query, query, key) and readable(rotation, rotation) and rotation.device == query.device):
        return None
    if key.shape != (batch, tokens, rope) or positions != tokens or rows not in (1, batch) or rope > width:
        return None
    outputs = torch.empty_like(query), torch.empty_like(key)
    sizes = heads, width - rope, rope, interleaved, triton.next_power_of_2(max(width - rope, rope // 2))
    _rotate[batch * tokens, heads + 1](query, key, rotation, *outputs, rows * tokens, *sizes, num_warps=1)
    return outputs
