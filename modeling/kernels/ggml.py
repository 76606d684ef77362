"""A matrix in one of llama.cpp's block formats, held as the bytes of its GGUF file.

`LAYOUTS` says where each format keeps its bits. The torch reference here and the CPU's kernels both unpack from that.
"""

from typing import Any, NamedTuple

import torch
from gguf import GGMLQuantizationType, quants
from torch import Tensor

from mla_moe.modeling.kernels.backends import accelerated_dequantize


class BitField(NamedTuple):
    """Some bits of each code. `run` bytes hold `run` codes in their lowest bits, and the next codes above those."""

    start: int
    bits: int
    run: int


class Layout(NamedTuple):
    """A block's weights are `scale * sub-scale * (code - zero) - minimum`. Places are in bytes from its start."""

    weights: int
    size: int
    fields: tuple[BitField, ...]  # from the codes' low bits up. Codes of 8 bits are signed
    zero: int = 0
    scale: int = 0  # an fp16
    byte_scales: int | None = None  # an int8 sub-scale for every 16 weights
    six_bit_scales: int | None = (
        None  # a sub-scale and a minimum for every 32. The minimums' fp16 scale follows `scale`
    )

    @property
    def bits(self) -> int:
        return sum(field.bits for field in self.fields)


LAYOUTS = {
    GGMLQuantizationType.Q4_0: Layout(32, 18, (BitField(2, 4, 16),), zero=8),
    GGMLQuantizationType.Q5_0: Layout(32, 22, (BitField(6, 4, 16), BitField(2, 1, 1)), zero=16),
    GGMLQuantizationType.Q8_0: Layout(32, 34, (BitField(2, 8, 32),)),
    GGMLQuantizationType.Q4_K: Layout(256, 144, (BitField(16, 4, 32),), six_bit_scales=4),
    GGMLQuantizationType.Q5_K: Layout(256, 176, (BitField(48, 4, 32), BitField(16, 1, 32)), six_bit_scales=4),
    GGMLQuantizationType.Q6_K: Layout(
        256, 210, (BitField(0, 4, 64), BitField(128, 2, 32)), zero=32, scale=208, byte_scales=192
    ),
}


def six_bit_scales(first: Any, second: Any, third: Any) -> tuple[list[Any], list[Any]]:
    """Eight sub-scales and eight minimums from twelve bytes. Each operand and each result is four bytes."""
    return [first & 63, (third & 15) | (first >> 2 & 48)], [second & 63, (third >> 4 & 15) | (second >> 2 & 48)]


def _codes(blocks: Tensor, layout: Layout) -> Tensor:
    def bits_of(field: BitField) -> Tensor:
        stored = blocks[:, field.start : field.start + layout.weights * field.bits // 8]
        if field.bits == 8:
            return stored
        shifts = torch.arange(0, 8, field.bits, dtype=torch.uint8, device=blocks.device)[:, None]
        return (stored.unflatten(1, (-1, 1, field.run)) >> shifts).bitwise_and_(2**field.bits - 1).flatten(1)

    low, *high = layout.fields
    codes = bits_of(low)
    for field in high:
        codes.add_(bits_of(field), alpha=2**low.bits)
    return codes.view(torch.int8).sub_(layout.zero) if layout.zero else codes.view(torch.int8)


def _dequantized(blocks: Tensor, layout: Layout) -> Tensor:
    """fp32 weights from `blocks`, which has a block in each row."""

    def half(place: int) -> Tensor:
        return blocks[:, place : place + 2].clone(memory_format=torch.contiguous_format).view(torch.float16).float()

    scales, minimums = half(layout.scale), None
    if (start := layout.byte_scales) is not None:
        scales = scales * blocks[:, start : start + layout.weights // 16].view(torch.int8)
    if (start := layout.six_bit_scales) is not None:
        factors, offsets = (torch.cat(each, 1) for each in six_bit_scales(*blocks[:, start : start + 12].split(4, 1)))
        scales, minimums = scales * factors, half(layout.scale + 2) * offsets
    values = _codes(blocks, layout).unflatten(1, (scales.shape[1], -1)) * scales[..., None]
    return values if minimums is None else values.sub_(minimums[..., None])


class GgmlWeight(NamedTuple):
    blocks: Tensor  # [..., outputs, bytes in a row], uint8
    kind: GGMLQuantizationType

    @property
    def tensors(self) -> tuple[Tensor]:
        return (self.blocks,)

    @property
    def shape(self) -> torch.Size:
        return torch.Size(quants.quant_shape_from_byte_shape(self.blocks.shape, self.kind))

    def expert(self, index: int | Tensor) -> "GgmlWeight":
        return GgmlWeight(self.blocks[index], self.kind)

    @accelerated_dequantize
    def dequantize(self, dtype: torch.dtype) -> Tensor:
        if (layout := LAYOUTS.get(self.kind)) is None:
            values = quants.dequantize(self.blocks.cpu().numpy(), self.kind)
            return torch.from_numpy(values).to(self.blocks.device, dtype)
        return _dequantized(self.blocks.reshape(-1, layout.size), layout).reshape(self.shape).to(dtype)


def row_bytes(columns: int, kind: GGMLQuantizationType) -> int:
    return quants.quant_shape_to_byte_shape((columns,), kind)[0]


class MixedParts(NamedTuple):
    """Parts of different types. Their rows differ in length, so they lie side by side, not one above the other."""

    blocks: Tensor  # [..., outputs of a part, bytes in a row of each part]
    kinds: tuple[GGMLQuantizationType, ...]

    @property
    def tensors(self) -> tuple[Tensor]:
        return (self.blocks,)

    @property
    def shape(self) -> torch.Size:
        *stack, rows, columns = self.parts()[0].shape
        return torch.Size((*stack, rows * len(self.kinds), columns))

    def parts(self) -> list[GgmlWeight]:
        shares = [row_bytes(256, kind) for kind in self.kinds]  # every size of block divides 256
        sizes = [self.blocks.shape[-1] * share // sum(shares) for share in shares]
        return list(map(GgmlWeight, self.blocks.split_with_sizes(sizes, -1), self.kinds))

    def expert(self, index: int | Tensor) -> "MixedParts":
        return MixedParts(self.blocks[index], self.kinds)

    def dequantize(self, dtype: torch.dtype) -> Tensor:
        parts = (GgmlWeight(part.blocks.contiguous(), part.kind) for part in self.parts())
        return torch.cat([part.dequantize(dtype) for part in parts], -2)
