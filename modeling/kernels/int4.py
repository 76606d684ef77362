"""Symmetric int4 in groups of 32 inputs: W[i, j] = (nibble[i, j] - 8) * scales[i, j // 32].

Eight neighbours in a row share an int32, the first in its lowest bits.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from mla_moe.modeling.kernels.backends import accelerated_dequantize

GROUP = 32
PER_WORD = 8
ZERO = 8


class Int4Weight(NamedTuple):
    words: Tensor  # [..., outputs, inputs / 8], int32
    scales: Tensor  # [..., outputs, inputs / 32], bf16, fp16 or fp32

    @property
    def tensors(self) -> tuple[Tensor, Tensor]:
        return self.words, self.scales

    @property
    def shape(self) -> torch.Size:
        return torch.Size((*self.words.shape[:-1], self.words.shape[-1] * PER_WORD))

    def expert(self, index: int | Tensor) -> "Int4Weight":
        return Int4Weight(self.words[index], self.scales[index])

    @accelerated_dequantize
    def dequantize(self, dtype: torch.dtype) -> Tensor:
        """Every float dtype holds the integers exactly, and a product in place is rounded once."""
        pairs = self.words.view(torch.uint8).to(torch.int16)
        integers = pairs.bitwise_or_(pairs << 4).bitwise_and_(0x0F0F).view(torch.int8).sub_(ZERO)
        return integers.to(dtype).unflatten(-1, (-1, GROUP)).mul_(self.scales[..., None]).flatten(-2)


def quantize(matrix: Tensor, scale_dtype: torch.dtype) -> Int4Weight:
    """Round to nearest. As in compressed-tensors, the 15 steps span a group's peak and its negative."""
    groups = matrix.float().unflatten(-1, (-1, GROUP))
    scales = (groups.abs().amax(-1) / 7.5).to(scale_dtype).clamp_(min=torch.finfo(scale_dtype).tiny)
    nibbles = (groups / scales[..., None]).round_().add_(ZERO).clamp_(0, 15).to(torch.uint8).flatten(-2)
    return Int4Weight((nibbles[..., ::2] | nibbles[..., 1::2] << 4).view(torch.int32), scales)
