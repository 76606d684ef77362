"""Our part in transformers' loading of a GGUF file: which modules stay packed, and where their tensors come from."""

import functools
import logging
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from mla_moe.configuration.gguf_header import find_gguf
from mla_moe.modeling.checkpoint.gguf.names import gguf_name, join_kv_b, split_kv_b
from mla_moe.modeling.checkpoint.gguf.reader import FLOATS, GgufReader
from mla_moe.modeling.checkpoint.layout import STACKS, mtp_copy_names
from mla_moe.modeling.checkpoint.loading import Pending, add_own_copy
from mla_moe.modeling.checkpoint.quantizer import Quantizer, quantized_modules
from mla_moe.modeling.checkpoint.reader import missing_tensors_error
from mla_moe.modeling.compat.transformers_internals import has_loaded_adapter
from mla_moe.modeling.kernels.ggml import MixedParts
from mla_moe.modeling.moe import Router
from mla_moe.modeling.quantization.ggml import Ggml
from mla_moe.modeling.quantization.modules import QuantizableModule, how_to_dequantize, quantizable

logger = logging.getLogger(__name__)

_HEAD, _EMBEDDING = "lm_head.weight", "embed_tokens.weight"


class GgufQuantizer(Quantizer):
    """`kv_b_proj` is always dequantized. It is small, and files hold its keys transposed, in blocks of their own."""

    def read_header(self, gguf_file: str) -> None:
        header = find_gguf(gguf_file)
        assert header is not None
        self.reader, self.pre_quantized = GgufReader(header), True

    def _process_model_before_weight_loading(self, model: PreTrainedModel, **_: Any) -> None:
        self._fit_mtp(model)
        self._check(model)
        for path, module in list(model.named_modules()):
            name = path.removeprefix("model.")
            if isinstance(module, Router):  # rounding it would change the routing
                module.weight = nn.Parameter(module.weight.to(torch.promote_types(module.weight.dtype, torch.float32)))
            elif isinstance(module, QuantizableModule | nn.Linear | nn.Embedding) and self._may_stay_packed(name):
                matrices = getattr(module, "matrices", {"weight": 1})
                stored = [(self._sources(f"{name}.{matrix}"), parts) for matrix, parts in matrices.items()]
                kinds = tuple(tuple(map(self.reader.kind, names)) * (parts // len(names)) for names, parts in stored)
                if any(kind not in FLOATS for each in kinds for kind in each):
                    model.set_submodule(path, module := quantizable(module))
                    module.allocate(Ggml(kinds))

    def _may_stay_packed(self, name: str) -> bool:
        return not (self.quantization_config.dequantize or name == "score" or name.endswith("kv_b_proj"))

    def _fit_mtp(self, model: PreTrainedModel) -> None:
        backbone, tensors = model.base_model, self.reader.tensors
        while (
            model.config.num_nextn_predict_layers and f"layers.{len(backbone.layers) - 1}.enorm.weight" not in tensors
        ):
            logger.warning("%s holds no MTP layer %d: loading without it.", self.reader.file, len(backbone.layers) - 1)
            del backbone.layers[-1]
            model.config.num_nextn_predict_layers -= 1
        for copy, original in mtp_copy_names(backbone).items():
            shared = model.get_output_embeddings() if original == _HEAD else model.get_input_embeddings()
            (original,) = self._sources(original)
            if shared is not None and {copy, original} <= tensors.keys() and not self.reader.are_equal(copy, original):
                add_own_copy(model, copy, shared)

    def _sources(self, name: str) -> list[str]:
        """The file's tensors that one of the model's is made of."""
        module, _, own = name.rpartition(".")
        if own in STACKS:
            whole = f"{name}.weight"
            return [whole] if whole in self.reader.tensors else [f"{module}.{part}.weight" for part in STACKS[own]]
        if name == _HEAD and name not in self.reader.tensors:
            return [_EMBEDDING]
        if "kv_b_proj" in name and name not in self.reader.tensors:
            return [name.replace("kv_b_proj", half) for half in ("k_b_proj", "v_b_proj")]
        return [name]

    def _check(self, model: PreTrainedModel) -> None:
        """The file must hold each of the model's tensors, in its shape. transformers would find out after reading."""
        shapes: dict[str, tuple[int, ...]] = {}
        for name, empty in _stored_tensors(model).items():
            sources = self._sources(name.removeprefix("model."))
            halved = len(sources) > 1 and "kv_b_proj" in name
            parts = split_kv_b(empty, model.config) if halved else _parts(empty, len(sources))
            shapes |= {source: tuple(part.shape) for source, part in zip(sources, parts, strict=True)}
        if absent := shapes.keys() - self.reader.tensors.keys():
            raise missing_tensors_error(str(self.reader.file), (gguf_name(name) or name for name in absent))
        for name, shape in shapes.items():
            if (stored := self.reader.tensors[name]).shape != shape:
                raise ValueError(f"{gguf_name(name)} in {stored.file} has shape {stored.shape}, not {shape}.")
        # A tensor that the config has no place for would change llama.cpp's result. Copies and MTP layers would not.
        trunk = tuple(f"layers.{index}." for index in range(model.config.num_hidden_layers))
        for name in self.reader.tensors.keys() - shapes.keys():
            if name.startswith(trunk) and not name.endswith(("k_b_proj.weight", "v_b_proj.weight")):
                raise ValueError(f"{self.reader.file} holds {gguf_name(name)}, for which its keys leave no place.")

    def get_state_dict(self, _file: str, model: PreTrainedModel) -> dict[str, Pending]:
        pending = {}
        for key, empty in _stored_tensors(model).items():
            module, name = model.get_submodule(key.rpartition(".")[0]), key.removeprefix("model.")
            pending[key] = Pending(functools.partial(self._read, module, name, empty), empty.shape)
        return pending

    def _read(self, module: Any, name: str, empty: Tensor) -> Tensor:
        sources = self._sources(name)
        if len(sources) > 1 and "kv_b_proj" in name:
            return join_kv_b(*(self.reader.read(source, empty.dtype) for source in sources))
        out = _allocate(empty)
        format = getattr(module, "format", None)
        if format and isinstance(weight := format.weight([out], module.matrices[name.rpartition(".")[2]]), MixedParts):
            views = [part.blocks for part in weight.parts()]
        else:
            views = _parts(out, len(sources))
        for source, view in zip(sources, views, strict=True):
            self.reader.read_into(source, view)
        return out

    def get_state_dict_and_metadata(self, model: PreTrainedModel) -> tuple[dict[str, Tensor] | None, dict[str, str]]:
        """Saving asks for this. Merging an adapter may have dequantized every module."""
        formats = [module.format for module in quantized_modules(model) if module.format]
        if formats and not has_loaded_adapter(model):
            raise ValueError(f"safetensors files cannot hold GGUF's blocks. {how_to_dequantize(formats[0])}")
        if not formats:
            vars(model.config).pop("quantization_config", None)
        return super().get_state_dict_and_metadata(model)

    def _dequantize(self, model: PreTrainedModel, dtype: torch.dtype | None = None) -> PreTrainedModel:
        super()._dequantize(model, dtype).tie_weights()
        return model


def _stored_tensors(model: PreTrainedModel) -> dict[str, Tensor]:
    """All but a tied head, and a classifier's `score`, which is new."""
    others = ("score.", _HEAD) if model.config.tie_word_embeddings else ("score.",)
    return {key: each for key, each in model.state_dict().items() if not key.startswith(others)}


def _parts(tensor: Tensor, count: int) -> list[Tensor]:
    return list(tensor.chunk(count, -2)) if count > 1 else [tensor]


def _allocate(like: Tensor) -> Tensor:
    """NumPy asks for huge pages, which are quicker both to fill and to read."""
    if like.dtype is torch.uint8:
        return torch.from_numpy(np.empty(like.shape, np.uint8))
    return torch.empty_like(like, device="cpu")
