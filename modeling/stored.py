"""The tensors in a checkpoint's safetensors shards, read one at a time, in FP8 or not as the reader wants them."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from mla_moe.configuration.quantization import SCALE_SUFFIX
from mla_moe.modeling.kernels.fp8 import FP8, BlockScaled, dequantize, quantize, scales_shape
from mla_moe.modeling.moe import Experts

_NAMES_SHOWN = 5
_SCALE_DTYPES = ("F32", "BF16", "F16", "F8_E8M0")  # fp32 holds each of these exactly


def missing_tensors_error(source: str, names: Iterable[str]) -> OSError:
    names = sorted(names)
    more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    return OSError(f"The checkpoint {source} lacks {', '.join(names[:_NAMES_SHOWN])}{more}.")


def _parts(name: str) -> int:
    """More than one only in a file that was saved with its experts stacked."""
    return Experts.matrices.get(name.rpartition(".")[2], 1)


class StoredTensors:
    """Names are without the `model.` prefix. The files are read and not mapped: their pages would be a second copy."""

    def __init__(self, shards: Iterable[str]) -> None:
        self.slices: dict[str, Any] = {}
        self.full_names: dict[str, str] = {}
        self.shards: dict[str, Path] = {}
        self._files: dict[Path, Any] = {}
        for shard in map(Path, shards):
            if not shard.is_file():
                raise FileNotFoundError(f"The shard {shard} is absent, though the checkpoint's index names it.")
            try:
                file = self._files[shard] = safe_open(shard, framework="pt", backend="pread")
            except SafetensorError as error:
                raise OSError(f"The shard {shard} is truncated or damaged ({error}).") from error
            for full_name in file.keys():  # noqa: SIM118
                name = full_name.removeprefix("model.")
                self.slices[name] = file.get_slice(full_name)
                self.full_names[name], self.shards[name] = full_name, shard

    def has_layer(self, index: int) -> bool:
        return any(name.startswith(f"layers.{index}.") for name in self.slices)

    def shape(self, name: str) -> tuple[int, ...]:
        return tuple(self.slices[name].get_shape())

    def is_fp8(self, name: str) -> bool:
        return name in self.slices and self.slices[name].get_dtype() == "F8_E4M3"

    def check_scales(self, source: str) -> None:
        """Every FP8 matrix needs its grid of scales, and every grid its matrix."""
        fp8 = list(filter(self.is_fp8, self.slices))
        if absent := [self.full_names[name] + SCALE_SUFFIX for name in fp8 if name + SCALE_SUFFIX not in self.slices]:
            raise missing_tensors_error(source, absent)
        for name, scales in self.slices.items():
            if (weight := name.removesuffix(SCALE_SUFFIX)) == name:
                continue
            full_name = self.full_names[name]
            if weight not in self.slices:
                raise missing_tensors_error(source, [full_name.removesuffix(SCALE_SUFFIX)])
            if not self.is_fp8(weight) or len(self.shape(weight)) < 2:
                raise ValueError(f"{full_name} in {source} belongs to a tensor that is no E4M3 matrix.")
            if self.shape(name) != (wanted := scales_shape(self.shape(weight), _parts(weight))):
                raise ValueError(
                    f"{full_name} in {source} has shape {self.shape(name)}, and its weight needs {wanted}."
                )
            if scales.get_dtype() not in _SCALE_DTYPES:
                raise ValueError(f"{full_name} in {source} is {scales.get_dtype()}, which is no format of scales.")

    def tensor(self, name: str) -> Tensor:
        """As it is stored. A slice could not read an empty tensor."""
        return self._files[self.shards[name]].get_tensor(self.full_names[name])

    def read_scaled(self, name: str, power_of_two: bool = False) -> BlockScaled:
        """A matrix in FP8: as it is stored, or else quantised."""
        if self.is_fp8(name):
            return BlockScaled(self.tensor(name), self.tensor(name + SCALE_SUFFIX).float())
        weight = quantize(self.tensor(name), _parts(name), power_of_two)
        if not weight.scales.isfinite().all():
            raise ValueError(f"{self.full_names[name]} cannot be quantised: it holds a value that is not finite.")
        return weight

    def read(self, name: str, dtype: torch.dtype, power_of_two: bool = False) -> Tensor:
        """A tensor in `dtype`. The values and scales of a matrix can be asked for even if it is not stored in FP8."""
        if name not in self.slices:
            return self.read_scaled(name.removesuffix(SCALE_SUFFIX), power_of_two).scales
        if dtype is FP8:
            return self.read_scaled(name, power_of_two).values
        if self.is_fp8(name):
            return dequantize(self.read_scaled(name), dtype, _parts(name))
        return self.tensor(name).to(dtype)

    def read_box(self, name: str, box: tuple[slice, ...], dtype: torch.dtype, power_of_two: bool = False) -> Tensor:
        """Part of a tensor. Only one that must change to or from FP8 is read whole for that."""
        if name in self.slices and self.is_fp8(name) == (dtype is FP8):
            # Mapped for the moment, since a slice that is read takes in its whole tensor.
            with safe_open(self.shards[name], framework="pt") as file:
                return file.get_slice(self.full_names[name])[box].to(dtype, copy=True)
        return self.read(name, dtype, power_of_two)[box]
