"""FP8 weights with one scale per block of 128 by 128 (§3.3.2): W[i, j] = values[i, j] * scales[i // 128, j // 128].

A matrix whose sides are no multiples of 128 ends in partial blocks. Where several matrices lie one above the other, as
an expert's gate and up do, each of these `parts` has blocks of its own. Activations have a scale per 1 by 128.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from mla_moe.modeling.kernels.backends import accelerated_dequantize

FP8 = torch.float8_e4m3fn
BLOCK = 128
LARGEST = torch.finfo(FP8).max
MIN_BLOCK_PEAK = 1e-4  # as in the released quantiser
MIN_TILE_PEAK = 1e-20  # the gradients of a large batch lie far below the other


class BlockScaled(NamedTuple):
    values: Tensor  # [..., outputs, inputs], float8_e4m3fn
    scales: Tensor  # [..., parts * ceil(outputs / parts / 128), ceil(inputs / 128)], fp32
    parts: int = 1

    @property
    def tensors(self) -> tuple[Tensor, Tensor]:
        return self.values, self.scales

    @property
    def shape(self) -> torch.Size:
        return self.values.shape

    def expert(self, index: int | Tensor) -> "BlockScaled":
        return BlockScaled(self.values.view(torch.uint8)[index].view(FP8), self.scales[index], self.parts)

    @accelerated_dequantize
    def dequantize(self, dtype: torch.dtype) -> Tensor:
        """Each element's product is taken in fp32, and then rounded to `dtype`."""
        values, scales, parts = self
        by_part = scales.unflatten(-2, (parts, scales.shape[-2] // parts))
        by_row = by_part.repeat_interleave(BLOCK, -2)[..., : values.shape[-2] // parts, :].flatten(-3, -2)
        return dequantize_rows(RowScaled(values, by_row), dtype)


class RowScaled(NamedTuple):
    values: Tensor  # [rows, channels], float8_e4m3fn
    scales: Tensor  # [rows, ceil(channels / 128)], fp32


def scales_shape(shape: Sequence[int], parts: int = 1) -> tuple[int, ...]:
    *stack, outputs, inputs = shape
    return *stack, parts * math.ceil(outputs / parts / BLOCK), math.ceil(inputs / BLOCK)


def quantize(weight: Tensor, parts: int = 1, power_of_two: bool = False) -> BlockScaled:
    """Scale each block so that its peak is FP8's largest value, or with `power_of_two` at least half of that."""
    *stack, outputs, inputs = weight.shape
    height = outputs // parts
    down, across = scales_shape((height, inputs))
    padded = F.pad(weight.unflatten(-2, (parts, height)), (0, -inputs % BLOCK, 0, -height % BLOCK))
    blocks = padded.float().reshape(*stack, parts * down, BLOCK, across, BLOCK)
    peaks = torch.maximum(blocks.amax((-3, -1)), -blocks.amin((-3, -1)))
    scales = _scales(peaks.clamp(min=MIN_BLOCK_PEAK), power_of_two)
    values = (blocks / scales[..., None, :, None]).to(FP8).view(padded.shape)[..., :height, :inputs]
    return BlockScaled(values.flatten(-3, -2).contiguous(), scales, parts)


def quantize_rows(x: Tensor, power_of_two: bool = False) -> RowScaled:
    channels = x.shape[1]
    tiles = F.pad(x, (0, -channels % BLOCK)).contiguous().float().unflatten(1, (math.ceil(channels / BLOCK), BLOCK))
    scales = _scales(tiles.abs().amax(2).clamp(min=MIN_TILE_PEAK), power_of_two)
    return RowScaled((tiles / scales[..., None]).flatten(1)[:, :channels].to(FP8), scales)


def _scales(peaks: Tensor, power_of_two: bool) -> Tensor:
    scales = peaks / LARGEST
    return scales.log2().ceil().exp2() if power_of_two else scales


def dequantize_rows(rows: RowScaled, dtype: torch.dtype = torch.float32) -> Tensor:
    """Every float dtype holds FP8's values exactly, and a product in place with fp32 scales is rounded once."""
    values, scales = rows
    out, scales = (_over_256(values).float(), scales * 256) if values.is_cpu else (values.to(dtype), scales)
    whole, rest = divmod(values.shape[-1], BLOCK)
    out[..., : whole * BLOCK].unflatten(-1, (whole, BLOCK)).mul_(scales[..., :whole, None])
    if rest:
        out[..., whole * BLOCK :].mul_(scales[..., whole:])
    return out.to(dtype)


def _over_256(values: Tensor) -> Tensor:
    """The same exponent and mantissa, as fp16. On a CPU, torch's own cast takes ten times as long."""
    bits = values.view(torch.int8).to(torch.int16).bitwise_left_shift_(7).bitwise_and_(~0x4000)
    # Only a NaN has all seven bits set, and carries into fp16's top exponent bit.
    return bits.bitwise_or_((bits + 0x80).bitwise_and_(0x4000)).view(torch.float16)
