"""What all the model classes share: initial weights, and loading and saving that lose and invent nothing."""

import os
import re
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers import initialization as init
from transformers.utils.output_capturing import OutputRecorder

from mla_moe.configuration import MlaMoeConfig
from mla_moe.modeling.attention import Attention
from mla_moe.modeling.checkpoint import (
    StoredTensors,
    fit_to_checkpoint,
    missing_tensors_error,
    mtp_copies,
    settle,
    stack_before_widening,
)
from mla_moe.modeling.decoder import DecoderLayer
from mla_moe.modeling.moe import Experts, Router
from mla_moe.modeling.mtp import EMBEDDING_COPY, HEAD_COPY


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

    def _grouped_mm_can_dispatch(self) -> bool:
        return True  # likewise for `experts_implementation`

    def _init_weights(self, module: nn.Module) -> None:
        super()._init_weights(module)
        if isinstance(module, Router | Experts):
            for weight in module.parameters():
                init.normal_(weight, std=self.config.initializer_range)
        if isinstance(module, Router):
            init.zeros_(module.e_score_correction_bias)

    @staticmethod
    def _load_pretrained_model(
        model: PreTrainedModel,
        state_dict: dict[str, Tensor] | None,
        checkpoint_files: list[str] | None,
        load_config: Any,
        expected_keys: list[str] | None = None,
    ) -> Any:
        is_adapter = expected_keys is not None
        in_memory = load_config.device_map is None and not load_config.is_quantized
        widening = in_memory and not is_adapter and load_config.dtype == torch.float32
        if not is_adapter and checkpoint_files and checkpoint_files[0].endswith(".safetensors"):
            stored = StoredTensors(checkpoint_files)
            if any(name.endswith("weight_scale_inv") for name in stored.slices):
                # transformers' reader gives partial blocks the wrong scales, without an error.
                raise NotImplementedError(f"{model.name_or_path} holds FP8 weights, which mla-moe cannot read.")
            fit_to_checkpoint(model, stored)
            if widening:
                stack_before_widening(model, stored)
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
        settle(model, torch.float32 if widening else None)
        return loading_info, offload_index

    def save_pretrained(
        self,
        save_directory: str | os.PathLike[str],
        is_main_process: bool = True,
        state_dict: dict[str, Tensor] | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        if not self._hf_peft_config_loaded:
            state_dict = self.state_dict() if state_dict is None else state_dict
            state_dict = {**state_dict, **mtp_copies(self, state_dict)}
        super().save_pretrained(save_directory, is_main_process, state_dict, *args, **kwargs)
