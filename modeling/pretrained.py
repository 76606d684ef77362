"""What all the model classes share: initial weights, and loading and saving that lose and invent nothing."""

import importlib
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from typing import Any, ClassVar
from unittest import mock

from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers import initialization as init
from transformers.integrations import is_deepspeed_zero3_enabled
from transformers.quantizers.auto import AUTO_QUANTIZER_MAPPING
from transformers.utils.output_capturing import OutputRecorder

from mla_moe.configuration import MlaMoeConfig
from mla_moe.configuration.quantization import FP8_METHOD, SCALE_SUFFIX
from mla_moe.modeling.attention import Attention
from mla_moe.modeling.checkpoint import fit_to_checkpoint, mtp_copies, pending_tensors, readable_in_place, stacking
from mla_moe.modeling.decoder import DecoderLayer
from mla_moe.modeling.moe import Experts, Router
from mla_moe.modeling.mtp import EMBEDDING_COPY, HEAD_COPY
from mla_moe.modeling.quantizer import Fp8Quantizer, describe_quantization
from mla_moe.modeling.scaled import ScalableModule
from mla_moe.modeling.stored import StoredTensors, missing_tensors_error

_hollow = ContextVar("hollow", default=False)


@contextmanager
def loading_hollow() -> Iterator[None]:
    """In this block, `from_pretrained` checks a language model's files but reads no weight. `distribute` does that."""
    token = _hollow.set(True)
    try:
        yield
    finally:
        _hollow.reset(token)


def _open_checkpoint(model: PreTrainedModel, shards: list[str], load_config: Any) -> tuple[dict[str, Any] | None, Any]:
    """What transformers' loader should take in place of the files, if anything, and its settings for that."""
    stored, quantizer = StoredTensors(shards), load_config.hf_quantizer
    fit_to_checkpoint(model, stored)
    ours = isinstance(quantizer, Fp8Quantizer)
    if not (ours and quantizer.pre_quantized) and any(name.endswith(SCALE_SUFFIX) for name in stored.slices):
        raise ValueError(f"{model.name_or_path} holds FP8 scales, but no quantization_config for the method 'fp8'.")
    unread = _hollow.get() and model.can_generate()
    if not ours and (quantizer is not None or is_deepspeed_zero3_enabled()):
        if unread:
            raise ValueError(f"{model.name_or_path} cannot be spread over ranks: only FP8 and unquantised weights can.")
        return None, load_config  # these read the files in their own way
    stored.check_scales(model.name_or_path)
    pending = pending_tensors(model, stored, ours and quantizer.power_of_two, unread)
    if unread:
        model.unread = stored
    return pending, replace(load_config, sharded_metadata={"weight_map": readable_in_place(model, stored)})


class MlaMoePreTrainedModel(PreTrainedModel):
    config: MlaMoeConfig
    base_model_prefix = "model"
    supports_gradient_checkpointing = True
    _no_split_modules: ClassVar = ["DecoderLayer", "MtpLayer"]
    _skip_keys_device_placement: ClassVar = ["cache"]
    _keep_in_fp32_modules_strict: ClassVar = ["e_score_correction_bias"]
    _keys_to_ignore_on_load_unexpected: ClassVar = [
        rf"layers\.\d+\.{re.escape(copy)}" for copy in (EMBEDDING_COPY, HEAD_COPY)
    ]
    _can_record_outputs: ClassVar = {
        "hidden_states": DecoderLayer,
        "attentions": Attention,
        "router_logits": OutputRecorder(Router, index=0),
    }
    # Scripts may ask for these. The request changes nothing: attention picks its own form.
    _supports_sdpa = True
    _supports_flash_attn = True
    _supports_flex_attn = True

    def __init__(self, config: PreTrainedConfig) -> None:
        config = MlaMoeConfig.of(config)
        config.check()  # `from_pretrained` overrides fields after the config is built
        super().__init__(config)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "peft_config":  # the first sign that PEFT, which takes a while to import, is in use
            importlib.import_module("mla_moe.modeling.lora")
        super().__setattr__(name, value)

    def agreed(self, choice: int) -> int:
        """A choice that was made from a clock. Ranks that must run the same passes replace it with a common one."""
        return choice

    def _grouped_mm_can_dispatch(self) -> bool:
        return True  # likewise for `experts_implementation`

    def _init_weights(self, module: nn.Module) -> None:
        if isinstance(module, ScalableModule) and module.is_fp8:
            return  # only ever loaded
        super()._init_weights(module)
        if isinstance(module, Router | Experts):
            for weight in module.parameters():
                init.normal_(weight, std=self.config.initializer_range)
        if isinstance(module, Router) and module.e_score_correction_bias is not None:
            init.zeros_(module.e_score_correction_bias)

    @classmethod
    def from_pretrained(cls, *args: Any, **kwargs: Any) -> Any:
        # transformers has one quantiser per method, and other models must keep theirs.
        with mock.patch.dict(AUTO_QUANTIZER_MAPPING, {FP8_METHOD: Fp8Quantizer}):
            return super().from_pretrained(*args, **kwargs)

    @staticmethod
    def _load_pretrained_model(
        model: PreTrainedModel,
        state_dict: dict[str, Tensor] | None,
        checkpoint_files: list[str] | None,
        load_config: Any,
        expected_keys: list[str] | None = None,
    ) -> Any:
        is_adapter = expected_keys is not None
        if not is_adapter and checkpoint_files and checkpoint_files[0].endswith(".safetensors"):
            state_dict, load_config = _open_checkpoint(model, checkpoint_files, load_config)
        loading_info, offload_index = PreTrainedModel._load_pretrained_model(
            model, state_dict, checkpoint_files, load_config, expected_keys
        )
        # A classifier's `score` is new by design, and one of two tied tensors is enough.
        missing = {name for name in loading_info.missing_keys if not name.startswith("score.")}
        for tied in model.all_tied_weights_keys.items():
            if not missing.issuperset(tied):
                missing.difference_update(tied)
        if missing and not is_adapter and not loading_info.conversion_errors:
            raise missing_tensors_error(model.name_or_path, missing)
        return loading_info, offload_index

    def save_pretrained(
        self,
        save_directory: str | os.PathLike[str],
        is_main_process: bool = True,
        state_dict: dict[str, Tensor] | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        quantizer = getattr(self, "hf_quantizer", None)
        if quantizer is None or isinstance(quantizer, Fp8Quantizer):
            self._weight_conversions, quantizer = stacking(), None  # any quantiser would replace `state_dict`
        if not self._hf_peft_config_loaded:
            describe_quantization(self)
            state_dict = self.state_dict() if state_dict is None else state_dict
            state_dict = {**state_dict, **mtp_copies(self, state_dict)}
        with mock.patch.object(self, "hf_quantizer", quantizer, create=True):
            super().save_pretrained(save_directory, is_main_process, state_dict, *args, **kwargs)
