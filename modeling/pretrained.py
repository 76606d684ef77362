"""What all the model classes share: initial weights, and loading and saving that lose and invent nothing."""

import importlib
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from typing import Any, ClassVar, NoReturn

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel, logging
from transformers import initialization as init
from transformers.integrations import is_deepspeed_zero3_enabled
from transformers.utils.output_capturing import OutputRecorder

from mla_moe.configuration.config import OUR_PREFIX, MlaMoeConfig, UnimplementedError
from mla_moe.configuration.gguf_header import HUB_OPTIONS, find_gguf
from mla_moe.configuration.relative import RelativeConfig
from mla_moe.modeling.attention import Attention
from mla_moe.modeling.checkpoint.bnb_quantizer import BnbQuantizer
from mla_moe.modeling.checkpoint.device_map import (
    better_auto_map,
    compute_experts_on_cpu,
    mark_as_placed,
    without_overlaps,
)
from mla_moe.modeling.checkpoint.layout import MTP_COPIES, stacking
from mla_moe.modeling.checkpoint.loading import fit_to_checkpoint, pending_tensors, readable_in_place
from mla_moe.modeling.checkpoint.quantizer import Quantizer, SavesGivenTensors, describe_quantization, loading_config
from mla_moe.modeling.checkpoint.reader import CheckpointReader, missing_tensors_error
from mla_moe.modeling.checkpoint.saving import in_file_form, mtp_copies
from mla_moe.modeling.compat import transformers_internals as compat
from mla_moe.modeling.decoder_layer import DecoderLayer
from mla_moe.modeling.moe import Experts, Router
from mla_moe.modeling.quantization import FORMATS, format_of, split_suffix
from mla_moe.modeling.quantization.modules import QuantizableModule

logger = logging.get_logger(__name__)

_SOURCE = "pretrained_model_name_or_path"
_hollow = ContextVar("hollow", default=False)
_loading_options = ContextVar[dict[str, Any]]("loading_options")  # of the current `from_pretrained`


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
    quantizer, source = load_config.hf_quantizer, model.name_or_path
    ours = isinstance(quantizer, Quantizer)
    reader = CheckpointReader(shards, quantizer.format if ours else None)
    fit_to_checkpoint(model, reader)
    is_read = quantizer is not None and quantizer.pre_quantized
    if not is_read and (scales := [name for name in reader.slices if split_suffix(name)[1]]):
        raise ValueError(f"{source} holds scales, such as {scales[0]}, but no quantization_config that reads them.")
    unread = _hollow.get() and model.can_generate()
    if not ours and (quantizer is not None or is_deepspeed_zero3_enabled()):
        if unread:
            raise ValueError(f"{source} cannot be spread over ranks, since another library reads its weights.")
        if isinstance(quantizer, BnbQuantizer):
            return quantizer.pending_tensors(model, reader, load_config.device_map), load_config
        return None, load_config
    reader.check_quantized(source)
    if unread:
        model.unread = reader
    weight_map = readable_in_place(model, reader)
    return pending_tensors(model, reader, unread), replace(load_config, sharded_metadata={"weight_map": weight_map})


def _choose_quantizers(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], compat.Makers]:
    """Also points the arguments at a GGUF file itself, so that it becomes the model's name, and an adapter's base."""
    source = args[0] if args else kwargs.get(_SOURCE)
    if (header := find_gguf(source, **kwargs)) is None:
        return args, {BnbQuantizer.method: BnbQuantizer, **dict.fromkeys(FORMATS, Quantizer.if_ours)}
    if _hollow.get():
        raise ValueError(f"{header.file} cannot be spread over ranks: a GGUF file is loaded whole.")
    from mla_moe.modeling.checkpoint.gguf.quantizer import GgufQuantizer  # remote code may run without `gguf`

    kwargs.pop(_SOURCE, None)
    kwargs["gguf_file"] = str(header.file)
    return (str(header.file), *args[1:]), {"gguf": GgufQuantizer}


def _leave_plans_to_stock(args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """transformers' parallel plans describe the stock modules. Points the arguments at a stock config."""
    if not (kwargs.get("tp_plan") or kwargs.get("distributed_config")):
        return
    if not isinstance(config := kwargs.get("config"), PreTrainedConfig):
        finding = {name: kwargs[name] for name in HUB_OPTIONS if name in kwargs}
        config = MlaMoeConfig.from_pretrained(config or (args[0] if args else kwargs[_SOURCE]), **finding)
    elif isinstance(config, RelativeConfig):
        kwargs["config"] = config.to_stock()
    if isinstance(config, RelativeConfig):
        raise UnimplementedError(config.model_type, "tp_plan and distributed_config need the stock class.")


class _NoAdapterYet:
    """PEFT, which takes a while to import, looks for a model's `peft_config` before it changes anything."""

    def __get__(self, model: Any, owner: type) -> NoReturn:
        if "peft" in sys.modules:
            importlib.import_module("mla_moe.modeling.lora.peft_layers")
        raise AttributeError("peft_config")


class MlaMoePreTrainedModel(compat.LoadingSteps):
    config: MlaMoeConfig
    peft_config: Any = _NoAdapterYet()
    part: Any = None  # this rank's `Part`, once the model is parallelized
    base_model_prefix = "model"
    supports_gradient_checkpointing = True
    _skip_keys_device_placement: ClassVar = ["cache", "cache_view"]
    _keep_in_fp32_modules: ClassVar = ["indexer.weights_proj"]  # in fp16. Other libraries' quantizers skip it too.
    _keep_in_fp32_modules_strict: ClassVar = ["e_score_correction_bias"]
    _keys_to_ignore_on_load_unexpected: ClassVar = ["inv_freq", *(rf"layers\.\d+\.{re.escape(c)}" for c in MTP_COPIES)]
    _keys_to_ignore_on_load_missing: Any
    _can_compile_fullgraph = True
    _can_record_outputs: ClassVar = {
        "hidden_states": DecoderLayer,
        "attentions": Attention,
        "router_logits": OutputRecorder(Router, index=0),
    }
    # Scripts may ask for these. The request changes nothing: attention picks its own form.
    _supports_sdpa = True
    _supports_flash_attn = True
    _supports_flex_attn = True

    def __new__(cls, config: Any = None, *_: Any, **__: Any) -> Any:
        """Our classes stand in for the stock ones by name, so a variant that only those implement must get them."""
        try:
            if isinstance(config, PreTrainedConfig):
                MlaMoeConfig.of(config)
        except UnimplementedError as error:
            return cls._stock_class_after(error)(config)
        return super().__new__(cls)

    def __init__(self, config: PreTrainedConfig) -> None:
        config = MlaMoeConfig.of(config)
        config.check()  # `from_pretrained` overrides fields after the config is built
        format_of(config)  # refuses a variant that is not implemented
        super().__init__(config)

    @classmethod
    def _stock_class_after(cls, error: UnimplementedError) -> Any:
        member, task = MlaMoeConfig.class_for(error.model_type), cls.__name__.removeprefix(OUR_PREFIX)
        if not issubclass(member, RelativeConfig) or (stock := member.stock_model_class(task)) is None:
            raise error
        return stock

    def agreed(self, choice: int) -> int:
        """A choice that was made from a clock. Ranks that must run the same passes replace it with a common one."""
        return choice if self.part is None else self.part.agreed(choice)

    def _init_weights(self, module: nn.Module) -> None:
        if isinstance(module, QuantizableModule) and module.format is not None:
            return  # only ever loaded
        super()._init_weights(module)
        if isinstance(module, Router | Experts):
            for weight in module.parameters():
                init.normal_(weight, std=self.config.initializer_range)
        if isinstance(module, Router) and module.e_score_correction_bias is not None:
            init.zeros_(module.e_score_correction_bias)
        if isinstance(module, nn.Embedding) and (std := getattr(self.config, "embedding_initializer_range", None)):
            init.copy_(module.weight, module.weight * (std / self.config.initializer_range))

    @classmethod
    def from_pretrained(cls, *args: Any, **kwargs: Any) -> Any:
        """transformers' method, with our reader for the weight formats in `FORMATS`, and our placement of experts."""
        token = _loading_options.set(kwargs)
        try:
            if isinstance(kwargs.get("device_map"), dict):
                kwargs["device_map"] = dict(kwargs["device_map"])  # `load_weights` changes it
            if isinstance(config := kwargs.get("config"), PreTrainedConfig):
                kwargs["config"] = MlaMoeConfig.of(config)
            _leave_plans_to_stock(args, kwargs)
            args, quantizers = _choose_quantizers(args, kwargs)
            with compat.loading_with(quantizers, dict.fromkeys(FORMATS, loading_config)):
                loaded = super().from_pretrained(*args, **kwargs)
            compute_experts_on_cpu(model := loaded[0] if isinstance(loaded, tuple) else loaded)
            if kwargs.get("device_map") == "auto":
                mark_as_placed(model)
            return loaded
        except UnimplementedError as error:
            stock = cls._stock_class_after(error)
            logger.warning_once(f"mla-moe leaves this model to transformers: {error}")
        finally:
            _loading_options.reset(token)
        return stock.from_pretrained(*args, **kwargs)

    def load_weights(self, state_dict: dict[str, Tensor] | None, files: list[str] | None, load_config: Any) -> Any:
        if files and files[0].endswith(".safetensors"):
            state_dict, load_config = _open_checkpoint(self, files, load_config)
        if (device_map := load_config.device_map) is not None:
            options, better = _loading_options.get({}), dict(device_map)
            if options.get("device_map") == "auto":
                # TRL loads by the class itself, and for training, which may need the other GPUs' memory.
                limits, by_user = options.get("max_memory"), compat.is_from_auto_class(options)
                better = better_auto_map(self, better, limits, load_config.hf_quantizer, may_use_one_gpu=by_user)
            device_map.clear()  # in place, since `from_pretrained` goes on to dispatch by this very dict
            device_map.update(without_overlaps(self, better))
        loading_info, offload_index = super().load_weights(state_dict, files, load_config)
        if hasattr(self, "score"):  # it has no use for a language model's MTP layers
            mtp = tuple(name.partition("eh_proj")[0] for name in loading_info.unexpected_keys if ".eh_proj." in name)
            loading_info.unexpected_keys = {name for name in loading_info.unexpected_keys if not name.startswith(mtp)}
        optional = self.config.optional_tensors
        self._keys_to_ignore_on_load_missing = {*(self._keys_to_ignore_on_load_missing or ()), *optional}
        # A classifier's `score` is new by design, and one of two tied tensors is enough.
        missing = {
            name for name in loading_info.missing_keys if not (name.startswith("score.") or name.endswith(optional))
        }
        for tied in self.all_tied_weights_keys.items():
            if not missing.issuperset(tied):
                missing.difference_update(tied)
        if missing and not loading_info.conversion_errors:
            raise missing_tensors_error(self.name_or_path, missing)
        return loading_info, offload_index

    def save_pretrained(
        self,
        save_directory: str | os.PathLike[str],
        is_main_process: bool = True,
        state_dict: dict[str, Tensor] | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        """transformers' method. It writes the released layout, with the MTP modules."""
        if self.part is not None:
            return self.part.save(save_directory, state_dict)
        quantizer = getattr(self, "hf_quantizer", None)
        if quantizer is None or isinstance(quantizer, SavesGivenTensors):
            compat.set_saved_conversions(self, [] if self.config.stacks_experts else stacking())
        if not compat.has_loaded_adapter(self):
            describe_quantization(self)
            state_dict = self.state_dict() if state_dict is None else state_dict
            state_dict = in_file_form(self, state_dict) | mtp_copies(self, state_dict)
        if isinstance(quantizer, SavesGivenTensors):
            quantizer.to_save = state_dict
        super().save_pretrained(save_directory, is_main_process, state_dict, *args, **kwargs)

    def resize_token_embeddings(self, *args: Any, **kwargs: Any) -> nn.Embedding:
        """transformers' method. An MTP module's own embedding or head gets the new rows of the model's."""
        if getattr(self.get_input_embeddings(), "format", None) or getattr(
            self.get_output_embeddings(), "format", None
        ):
            raise ValueError("A quantized embedding or head cannot be resized. Call model.dequantize() first.")
        embedding, head = super().resize_token_embeddings(*args, **kwargs), self.get_output_embeddings()
        for module in self.base_model.layers[self.config.num_hidden_layers :]:
            for own, shared, size in (
                (module.own_embedding, embedding, "num_embeddings"),
                (module.own_head, head, "out_features"),
            ):
                if own is not None:
                    rows = torch.cat(
                        [own.weight[: len(shared.weight)], shared.weight[len(own.weight) :].to(own.weight)]
                    )
                    own.weight = nn.Parameter(rows.detach(), own.weight.requires_grad)
                    setattr(own, size, len(rows))
        return embedding
