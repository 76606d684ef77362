"""The released file layout: one tensor per expert, and MTP as the layers after the last, each with copies of the
embedding and head. This checks a checkpoint against a model, and supplies those copies when saving.
"""

import logging
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import align_module_device
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn
from transformers import PreTrainedModel

from mla_moe.modeling.moe import Experts, Router
from mla_moe.modeling.mtp import EMBEDDING_COPY, HEAD_COPY

logger = logging.getLogger(__name__)

_NAMES_SHOWN = 5
_ROWS_COMPARED = 16


class StoredTensors:
    """The tensors in a checkpoint's safetensors shards, by name without the `model.` prefix. None is read whole."""

    def __init__(self, shards: Iterable[str]) -> None:
        self.slices: dict[str, Any] = {}
        for shard in shards:
            try:
                file = safe_open(shard, framework="pt")
            except SafetensorError as error:
                raise OSError(f"The shard {Path(shard)} is truncated or damaged ({error}).") from error
            self.slices |= {name.removeprefix("model."): file.get_slice(name) for name in file.keys()}  # noqa: SIM118

    def has_layer(self, index: int) -> bool:
        return any(name.startswith(f"layers.{index}.") for name in self.slices)


def missing_tensors_error(source: str, names: Iterable[str]) -> OSError:
    names = sorted(names)
    more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    return OSError(f"The checkpoint {source} lacks {', '.join(names[:_NAMES_SHOWN])}{more}.")


def fit_to_checkpoint(model: PreTrainedModel, stored: StoredTensors) -> None:
    """Prepare a model that is still empty to take exactly what is stored."""
    backbone, config = model.base_model, model.config
    _drop_absent_mtp(backbone, stored)
    for name, module in backbone.named_modules():
        if isinstance(module, Experts) and f"{name}.gate_up_proj" not in stored.slices:
            # Stacking comes before transformers' own check, which could name only the whole stack.
            expected = {f"{name}.{tensor}" for tensor, _, _ in module.released_tensors()}
            if absent := expected - stored.slices.keys():
                raise missing_tensors_error(config.name_or_path, (f"model.{name}" for name in absent))
        elif isinstance(module, Router):
            # Stock transformers saves fp32 routers in a bf16 model. Rounding them would change the routing.
            weight = stored.slices.get(f"{name}.weight")
            if weight is not None and weight.get_dtype() == "F32" and module.weight.element_size() < 4:
                module.weight = nn.Parameter(module.weight.float())
    _warn_of_unequal_copies(model, stored)


def stack_before_widening(model: PreTrainedModel, stored: StoredTensors) -> None:
    """Have bf16 experts load as bf16, for `settle` to widen a stack at a time.

    transformers would widen every expert on its worker threads and then stack them, and the threads' heaps would keep
    that second copy's memory.
    """
    for name, module in model.base_model.named_modules():
        if isinstance(module, Experts):
            slices = (stored.slices.get(f"{name}.{tensor}") for tensor, _, _ in module.released_tensors())
            if all(tensor is not None and tensor.get_dtype() == "BF16" for tensor in slices):
                module.bfloat16()


def settle(model: PreTrainedModel, widen_to: torch.dtype | None) -> None:
    """Finish what the loader leaves."""
    for module in model.modules():
        if isinstance(module, Experts) and widen_to is not None:
            module.to(widen_to)
        elif isinstance(module, Router):
            # Loaded with no cast, the bias is a view of the file, and alone would keep all of it mapped.
            module.e_score_correction_bias.data = module.e_score_correction_bias.clone()


def _drop_absent_mtp(backbone: PreTrainedModel, stored: StoredTensors) -> None:
    """Stock transformers saves a config that promises MTP, and none of its tensors."""
    config = backbone.config
    while config.num_nextn_predict_layers and not stored.has_layer(len(backbone.layers) - 1):
        logger.warning("%s holds no MTP layer %d: loading without it.", config.name_or_path, len(backbone.layers) - 1)
        del backbone.layers[-1]
        config.num_nextn_predict_layers -= 1


def _copy_names(model: PreTrainedModel, copy: str) -> Iterator[str]:
    for index in range(model.config.num_hidden_layers, len(model.base_model.layers)):
        yield f"layers.{index}.{copy}"


def _warn_of_unequal_copies(model: PreTrainedModel, stored: StoredTensors) -> None:
    for copy, original in ((EMBEDDING_COPY, "embed_tokens.weight"), (HEAD_COPY, "lm_head.weight")):
        for name in _copy_names(model, copy):
            if name in stored.slices and original in stored.slices:
                first, second = (stored.slices[key][:_ROWS_COMPARED].float() for key in (name, original))
                if not torch.equal(first, second):
                    logger.warning("model.%s differs from %s. MTP shares the latter, and saves it.", name, original)


def mtp_copies(model: PreTrainedModel, state_dict: dict[str, Tensor]) -> dict[str, Tensor]:
    """The copies of the embedding and head that belong with `state_dict` in a file."""
    prefix = "" if model.base_model is model else "model."
    sources = (
        (EMBEDDING_COPY, f"{prefix}embed_tokens.weight", model.get_input_embeddings()),
        (HEAD_COPY, "lm_head.weight", model.get_output_embeddings()),
    )
    copies = {}
    for copy, original, module in sources:
        if original in state_dict:
            for name in _copy_names(model, copy):
                with align_module_device(module):  # an offloaded weight is on the meta device until then
                    weight = module.weight if state_dict[original].is_meta else state_dict[original]
                    copies[prefix + name] = weight.detach().to("cpu", copy=True)
    return copies
