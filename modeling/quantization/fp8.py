"""The released FP8 format (§3.3.2): E4M3 values, and an fp32 scale for each block of 128 by 128."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from torch import Tensor

from mla_moe.configuration.quantization import RELEASED_FP8, check_fp8_variant
from mla_moe.modeling.kernels.fp8 import BLOCK, FP8, BlockScaled, quantize, scales_shape
from mla_moe.modeling.quantization.interface import WeightFormat

SCALE_SUFFIX = "_scale_inv"  # despite the name, these scales multiply

_POWER_OF_TWO = "ue8m0"
_SCALE_DTYPES = ("F32", "BF16", "F16", "F8_E8M0")  # fp32 holds each of these exactly


@dataclass(frozen=True)
class Fp8(WeightFormat):
    power_of_two: bool = False  # whether scales are rounded up to one, as in DeepSeek-V3.1

    title, method, dtype, file_dtype = "FP8", "fp8", FP8, "F8_E4M3"
    suffixes, block, bytes_per_value = ("", SCALE_SUFFIX), (BLOCK, BLOCK), 1 + 4 / BLOCK**2
    dequantizing_config = "FineGrainedFP8Config(dequantize=True)"

    @classmethod
    def from_settings(cls, settings: dict[str, Any]) -> Self:
        check_fp8_variant(settings)
        return cls(settings.get("scale_fmt") == _POWER_OF_TWO)

    def settings(self) -> dict[str, Any]:
        return RELEASED_FP8 | ({"scale_fmt": _POWER_OF_TWO} if self.power_of_two else {})

    def quantize(self, matrix: Tensor, parts: int) -> BlockScaled:
        return quantize(matrix, parts, self.power_of_two)

    @staticmethod
    def weight(tensors: Sequence[Tensor], parts: int) -> BlockScaled:
        return BlockScaled(tensors[0], tensors[1].float(), parts)

    @staticmethod
    def check_stored(name: str, slices: Sequence[Any], parts: int) -> None:
        (values, scales), name = slices, name + SCALE_SUFFIX
        if (shape := tuple(scales.get_shape())) != (wanted := scales_shape(values.get_shape(), parts)):
            raise ValueError(f"{name} has shape {shape}, and its weight needs {wanted}.")
        if scales.get_dtype() not in _SCALE_DTYPES:
            raise ValueError(f"{name} is {scales.get_dtype()}, which is no format of scales.")
