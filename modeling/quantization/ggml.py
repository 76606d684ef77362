"""llama.cpp's block formats. A matrix is one tensor of bytes, in which each block of a row carries its own scales.

They come only from GGUF files, where each tensor has a type of its own. So each module has its own `Ggml`, and no
`quantization_config` describes them: they are not in `FORMATS`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from gguf import GGMLQuantizationType
from torch import Tensor

from mla_moe.modeling.kernels.ggml import GgmlWeight, MixedParts, row_bytes
from mla_moe.modeling.quantization.interface import WeightFormat


def _only_in_gguf(*_: Any) -> NoReturn:
    raise NotImplementedError("llama.cpp's formats are stored only in GGUF files.")


@dataclass(frozen=True)
class Ggml(WeightFormat):
    kinds: tuple[tuple[GGMLQuantizationType, ...], ...]  # for each of the module's matrices, the type of each part

    title, method, dtype, suffixes = "GGUF", "gguf", torch.uint8, ("",)
    dequantizing_config = "GgufConfig(dequantize=True)"
    from_settings = settings = check_stored = _only_in_gguf  # type: ignore[assignment]

    def _kinds_of(self, parts: int) -> tuple[GGMLQuantizationType, ...]:
        """A module's matrices differ in their numbers of parts."""
        return next(kinds for kinds in self.kinds if len(kinds) == parts)

    def quantize(self, matrix: Tensor, parts: int) -> GgmlWeight | MixedParts:
        """Only lays out a matrix on the meta device: the blocks themselves come from a file."""
        if not matrix.is_meta:
            _only_in_gguf()
        (*stack, rows, columns), kinds = matrix.shape, self._kinds_of(parts)
        beside = kinds if len(set(kinds)) > 1 else kinds[:1]
        shape = *stack, rows // len(beside), sum(row_bytes(columns, kind) for kind in beside)
        return self.weight([matrix.new_empty(shape, dtype=self.dtype)], parts)

    def weight(self, tensors: Sequence[Tensor], parts: int) -> GgmlWeight | MixedParts:  # type: ignore[override]
        kinds = self._kinds_of(parts)
        return MixedParts(tensors[0], kinds) if len(set(kinds)) > 1 else GgmlWeight(tensors[0], kinds[0])
