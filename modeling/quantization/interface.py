"""What a weight format says about itself: how it is configured, stored, made and held."""

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from mla_moe.modeling.kernels.weights import QuantizedWeight

_PROJECTION = re.compile(
    r"layers\.\d+\.(self_attn|mlp)\.([\w.]*(?<!weights)_proj(_with_mqa)?|indexer\.(wq_b|wk))(\.weight)?$"
)


def is_projection(name: str) -> bool:
    """Whether releases quantize it. They leave embeddings, routers, norms, `eh_proj`, `weights_proj` and the head."""
    return _PROJECTION.search(name) is not None


class WeightFormat(ABC):
    """In files and in modules alike, a quantized matrix keeps its name, and its other tensors add a suffix to it.

    Where several matrices lie one above the other in a tensor, as an expert's gate and up projections do, `parts`
    counts them. Each part is quantized by itself.
    """

    title: ClassVar[str]  # for messages
    method: ClassVar[str]  # the `quant_method` of a `quantization_config`
    dtype: ClassVar[torch.dtype]  # of the quantized values
    file_dtype: ClassVar[str]  # the same, as safetensors spells it
    suffixes: ClassVar[tuple[str, ...]]  # in the order of `QuantizedWeight.tensors`, so the first is empty
    block: ClassVar[tuple[int, int]]  # the rows and columns that share a scale, which no shard may cut through
    bytes_per_value: ClassVar[float]  # with its share of the scales
    dequantizing_config: ClassVar[str]  # what to pass to `from_pretrained` for plain weights
    values_per_element: ClassVar[int] = 1  # along a row of the quantized values
    # Where files differ from modules: their suffix for each of the tensors, and then any that `to_file` adds.
    file_suffixes: ClassVar[tuple[str, ...]] = ()
    config_class: ClassVar[type | None] = None  # to load with, in place of transformers' class for `method`

    @classmethod
    def reads(cls, settings: dict[str, Any]) -> bool:
        """Whether this variant of `method` is ours. Any other is left to transformers' quantizer."""
        return True

    @classmethod
    @abstractmethod
    def from_settings(cls, settings: dict[str, Any]) -> Self:
        """From a `quantization_config`. Raises a `ValueError` for a variant that is not implemented."""

    @abstractmethod
    def settings(self) -> dict[str, Any]:
        """The `quantization_config` to save."""

    def settings_without(self, plain: Mapping[str, str]) -> dict[str, Any]:
        """The same, for other readers, where some modules are not quantized. `plain` has a matrix's name for each."""
        listed = {"modules_to_not_convert": [*plain, "lm_head"]} if any(map(self.covers, plain.values())) else {}
        return self.settings() | listed

    def covers(self, name: str) -> bool:
        """Whether the settings have this tensor quantized."""
        return is_projection(name)

    def as_stored(self, slices: Sequence[Any]) -> Self:
        """The format that holds a matrix's safetensors slices in the dtypes that they have."""
        return self

    def to_file(self, weight: QuantizedWeight, dtype: torch.dtype) -> dict[str, Tensor]:
        """A file's tensors for one matrix, which stands for `dtype`, by their suffixes."""
        return dict(zip(self.suffixes, weight.tensors, strict=True))

    @abstractmethod
    def quantize(self, matrix: Tensor, parts: int) -> QuantizedWeight:
        """Also takes a stack, or a tensor on the meta device."""

    @staticmethod
    @abstractmethod
    def weight(tensors: Sequence[Tensor], parts: int) -> QuantizedWeight:
        """From a file's or a module's tensors, one for each suffix."""

    @staticmethod
    @abstractmethod
    def check_stored(name: str, slices: Sequence[Any], parts: int) -> None:
        """Raise a `ValueError` unless these safetensors slices, one for each suffix, belong together."""
