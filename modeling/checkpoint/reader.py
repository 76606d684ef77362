"""The tensors in a checkpoint's safetensors shards, read one at a time, and quantized or not as they are wanted."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from mla_moe.modeling.checkpoint.layout import parts_of, released_name
from mla_moe.modeling.kernels.weights import QuantizedWeight
from mla_moe.modeling.quantization import FORMATS, name_in_modules, split_suffix
from mla_moe.modeling.quantization.interface import WeightFormat

_NAMES_SHOWN = 5


def missing_tensors_error(source: str, names: Iterable[str]) -> OSError:
    names = sorted(names)
    more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    return OSError(f"The checkpoint {source} lacks {', '.join(names[:_NAMES_SHOWN])}{more}.")


def _stored_suffixes(kind: type[WeightFormat]) -> tuple[str, ...]:
    return "", *(kind.file_suffixes or kind.suffixes)[1:]


class CheckpointReader:
    """Names are without the `model.` prefix. The files are read and not mapped: their pages would be a second copy.

    `format` is the one that a matrix is given in when its quantized values or its scales are asked for.
    """

    def __init__(self, shards: Iterable[str], format: WeightFormat | None = None) -> None:
        self.format = format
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
                name = name_in_modules(released_name(full_name.removeprefix("model.")))
                self.slices[name] = file.get_slice(full_name)
                self.full_names[name], self.shards[name] = full_name, shard

    def has_layer(self, index: int) -> bool:
        return any(name.startswith(f"layers.{index}.") for name in self.slices)

    def shape(self, name: str) -> tuple[int, ...]:
        return tuple(self.slices[name].get_shape())

    def plain_shape(self, name: str) -> tuple[int, ...]:
        """The shape once dequantized."""
        shape, kind = self.shape(name), self.stored_format(name)
        return (*shape[:-1], shape[-1] * kind.values_per_element) if kind else shape

    def stored_format(self, name: str) -> type[WeightFormat] | None:
        dtype = self.slices[name].get_dtype() if name in self.slices else None
        kinds = (kind for kind in FORMATS.values() if kind.file_dtype == dtype)
        return next((kind for kind in kinds if self.full_names[name].endswith(kind.file_suffixes[:1] or "")), None)

    def stored_slices(self, name: str, kind: type[WeightFormat]) -> list[Any]:
        return [self.slices[name + suffix] for suffix in _stored_suffixes(kind)]

    def check_quantized(self, source: str) -> None:
        """Every quantized matrix needs its scales, and all scales their matrix."""
        kinds = {name: kind for name in self.slices if (kind := self.stored_format(name))}
        wanted = [(name, suffix) for name, kind in kinds.items() for suffix in _stored_suffixes(kind)]
        if absent := [(name, suffix) for name, suffix in wanted if name + suffix not in self.slices]:
            raise missing_tensors_error(source, (name_in_modules(self.full_names[name]) + end for name, end in absent))
        for name, full_name in self.full_names.items():
            matrix, suffix = split_suffix(name)
            if suffix and matrix not in self.slices:
                raise missing_tensors_error(source, [full_name.removesuffix(suffix)])
            if suffix and (matrix not in kinds or len(self.shape(matrix)) < 2):
                raise ValueError(f"{full_name} in {source} belongs to a tensor that is no quantized matrix.")
        for name, kind in kinds.items():
            kind.check_stored(f"{source}: {self.full_names[name]}", self.stored_slices(name, kind), parts_of(name))

    def tensor(self, name: str) -> Tensor:
        """As it is stored. A slice could not read an empty tensor."""
        return self._files[self.shards[name]].get_tensor(self.full_names[name])

    def read_quantized(self, name: str) -> QuantizedWeight:
        """A matrix as it is stored, or else quantized to `format`."""
        if kind := self.stored_format(name):
            return kind.weight([self.tensor(name + suffix) for suffix in kind.suffixes], parts_of(name))
        return self.read_as_format(name)

    def read_as_format(self, name: str) -> QuantizedWeight:
        """A matrix quantized to `format`, however it is stored."""
        assert self.format is not None
        plain = self.read(name, torch.float32) if self.stored_format(name) else self.tensor(name)
        weight = self.format.quantize(plain, parts_of(name))
        if not all(scales.isfinite().all() for scales in weight.tensors[1:]):
            raise ValueError(f"{self.full_names[name]} cannot be quantised: it holds a value that is not finite.")
        return weight

    def needs_conversion(self, name: str, dtype: torch.dtype) -> bool:
        """Whether reading this tensor in `dtype` takes more than a cast."""
        if name not in self.slices:
            return True
        if kind := self.stored_format(name):
            return dtype is not kind.dtype
        return self.format is not None and dtype is self.format.dtype and not split_suffix(name)[1]

    def read(self, name: str, dtype: torch.dtype) -> Tensor:
        """A tensor in `dtype`. A matrix's quantized values and scales can be asked for even if it is stored plain."""
        if not self.needs_conversion(name, dtype):
            return self.tensor(name).to(dtype)
        matrix, suffix = split_suffix(name)
        weight = self.read_quantized(matrix)
        if self.stored_format(matrix) or self.format is None:
            return weight.dequantize(dtype)
        return weight.tensors[self.format.suffixes.index(suffix)]

    def read_slice(self, name: str, index: tuple[slice, ...], dtype: torch.dtype) -> Tensor:
        """Part of a tensor. Only one that must be quantized or dequantized is read whole for that."""
        if self.needs_conversion(name, dtype):
            return self.read(name, dtype)[index]
        # Mapped for the moment, since a slice that is read takes in its whole tensor.
        with safe_open(self.shards[name], framework="pt") as file:
            return file.get_slice(self.full_names[name])[index].to(dtype, copy=True)
