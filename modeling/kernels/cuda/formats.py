"""Reads a tile of a weight as fp32, dequantizing it in registers. A stack's matrices lie one above the other."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor, nn

from mla_moe.modeling.kernels import fp8, int4
from mla_moe.modeling.kernels.ggml import LAYOUTS, BitField, GgmlWeight, Layout
from mla_moe.modeling.kernels.weights import Weight

DTYPES = (torch.bfloat16, torch.float16, torch.float32)
_FP8_BLOCK, _INT4_GROUP, _INT4_ZERO = tl.constexpr(fp8.BLOCK), tl.constexpr(int4.GROUP), tl.constexpr(int4.ZERO)


def _are_plain(like: Tensor, dtype: torch.dtype, *tensors: Tensor) -> bool:
    return all(
        type(tensor) in (Tensor, nn.Parameter)
        and (tensor.dtype, tensor.device) == (dtype, like.device)
        and tensor.is_contiguous()
        for tensor in tensors
    )


def readable(like: Tensor, *tensors: Tensor) -> bool:
    """Whether each tensor is plain, contiguous memory with the device and the floating dtype of `like`."""
    return like.dtype in DTYPES and _are_plain(like, like.dtype, *tensors)


@dataclass(frozen=True)
class _Blocks:
    """A `Layout` with no tuple in it, which Triton can take as one constant."""

    weights: int
    size: int
    zero: int
    scale: int
    byte_scales: int | None
    six_bit_scales: int | None
    low_start: int
    low_bits: int
    low_run: int
    high_start: int
    high_bits: int
    high_run: int

    @classmethod
    def of(cls, layout: Layout) -> "_Blocks":
        weights, size, fields, zero, scale, byte_scales, six_bit_scales = layout
        low, high, *_ = *fields, BitField(0, 0, 0)
        return cls(weights, size, zero, scale, byte_scales, six_bit_scales, *low, *high)


_BLOCKS = {kind: _Blocks.of(layout) for kind, layout in LAYOUTS.items()}


class Matrix(NamedTuple):
    """A weight as `load_tile` takes it."""

    values: Tensor
    scales: Tensor | None
    form: Any


def matrix_of(weight: Weight, x: Tensor, shape: tuple[int, ...], parts: int = 1) -> Matrix | None:
    """None unless `weight` has this `shape` and a kernel can multiply `x` by it."""
    if weight.shape != shape or not weight.shape.numel() or not readable(x, x):
        return None
    if isinstance(weight, Tensor):
        return Matrix(weight, None, "plain") if readable(x, weight) else None
    if isinstance(weight, GgmlWeight):
        fits = weight.kind in _BLOCKS and _are_plain(x, torch.uint8, weight.blocks)
        return Matrix(weight.blocks, None, _BLOCKS[weight.kind]) if fits else None
    if isinstance(weight, fp8.BlockScaled):
        form, dtype, fits = "fp8", fp8.FP8, weight.scales.shape == fp8.scales_shape(shape, parts)
    elif isinstance(weight, int4.Int4Weight):
        form, dtype, fits = "int4", torch.int32, weight.scales.shape == (*shape[:-1], shape[-1] / int4.GROUP)
    else:
        return None
    values, scales = weight.tensors
    fits = fits and _are_plain(x, dtype, values) and scales.device == x.device and readable(scales, scales)
    return Matrix(values.view(torch.uint8), scales, form) if fits else None


@triton.jit
def _byte(places: tl.tensor, live: tl.tensor) -> tl.tensor:
    return tl.load(places, live, 0).to(tl.int32)


@triton.jit
def _signed(byte: tl.tensor) -> tl.tensor:
    return (byte ^ 128) - 128


@triton.jit
def _half(places: tl.tensor, live: tl.tensor) -> tl.tensor:
    return tl.load(places.to(tl.pointer_type(tl.float16)), live, 0.0).to(tl.float32)


@triton.jit
def _bits(field: tl.tensor, index: tl.tensor, live: tl.tensor, BITS: tl.constexpr, RUN: tl.constexpr) -> tl.tensor:
    """A `BitField` of the weights with this `index` in their block."""
    PER_RUN: tl.constexpr = RUN * 8 // BITS
    byte = _byte(field + index // PER_RUN * RUN + index % RUN, live)
    return (byte >> (index % PER_RUN // RUN * BITS)) & ((1 << BITS) - 1)


@triton.jit
def _from_blocks(row: tl.tensor, columns: tl.tensor, live: tl.tensor, FORM: tl.constexpr) -> tl.tensor:
    block, index = row + columns // FORM.weights * FORM.size, columns % FORM.weights
    codes = _bits(block + FORM.low_start, index, live, FORM.low_bits, FORM.low_run)
    if FORM.low_bits == 8:
        codes = _signed(codes)
    if FORM.high_bits:
        codes |= _bits(block + FORM.high_start, index, live, FORM.high_bits, FORM.high_run) << FORM.low_bits
    values = (codes - FORM.zero) * _half(block + FORM.scale, live)
    if FORM.byte_scales is not None:
        values *= _signed(_byte(block + FORM.byte_scales + index // 16, live))
    if FORM.six_bit_scales is not None:
        places, is_early = block + FORM.six_bit_scales + index // 32 % 4, index < 128
        first, second, third = _byte(places, live), _byte(places + 4, live), _byte(places + 8, live)
        values *= tl.where(is_early, first & 63, (third & 15) | (first >> 2 & 48))
        values -= tl.where(is_early, second & 63, third >> 4 | (second >> 2 & 48)) * _half(block + FORM.scale + 2, live)
    return values


@triton.jit
def _from_fp8(byte: tl.tensor) -> tl.tensor:
    """By way of fp16, with the same exponent and mantissa: Ampere has no FP8 type."""
    halves = ((byte & 128) << 8 | (byte & 127) << 7).to(tl.uint16).to(tl.float16, bitcast=True)
    return tl.where(byte & 127 == 127, float("nan"), halves.to(tl.float32) * 256)


@triton.jit
def load_tile(
    values: tl.tensor,
    scales: tl.tensor,
    FORM: tl.constexpr,
    matrix: tl.tensor,
    rows: tl.tensor,  # [rows, 1]
    columns: tl.tensor,  # [1, columns]
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """Of matrix number `matrix` in a stack. Outside it there are zeros."""
    live, lines = (rows < HEIGHT) & (columns < WIDTH), (matrix * HEIGHT + rows).to(tl.int64)
    if FORM == "plain":
        tile = tl.load(values + lines * WIDTH + columns, live, 0.0, eviction_policy="evict_first").to(tl.float32)
    elif FORM == "fp8":
        blocks = (matrix * tl.cdiv(HEIGHT, _FP8_BLOCK) + rows // _FP8_BLOCK) * tl.cdiv(WIDTH, _FP8_BLOCK)
        tile = _from_fp8(_byte(values + lines * WIDTH + columns, live))
        tile *= tl.load(scales + blocks + columns // _FP8_BLOCK, live, 0.0).to(tl.float32)
    elif FORM == "int4":
        factors = tl.load(scales + lines * (WIDTH // _INT4_GROUP) + columns // _INT4_GROUP, live, 0.0)
        tile = (_bits(values + lines * (WIDTH // 2), columns, live, 4, 1) - _INT4_ZERO) * factors.to(tl.float32)
    else:
        tile = _from_blocks(values + lines * (WIDTH // FORM.weights * FORM.size), columns, live, FORM)
    return tile
