"""The private steps of transformers' loading and generation, and its tables of quantizers and class names."""

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from torch import Tensor
from transformers import GenerationConfig, GenerationMixin, PreTrainedModel
from transformers.cache_utils import Cache
from transformers.models.auto import modeling_auto
from transformers.quantizers.auto import AUTO_QUANTIZATION_CONFIG_MAPPING, AUTO_QUANTIZER_MAPPING
from transformers.utils import peft_utils

from mla_moe.modeling.compat import expose, require

GenerationSteps = expose(
    GenerationMixin,
    validate_model_kwargs="_validate_model_kwargs",
    validate_generation_mode="_validate_generation_mode",
    prepare_model_inputs="_prepare_model_inputs",
    get_logits_processor="_get_logits_processor",
    prefill="_prefill",
    sample="_sample",
    beam_search="_beam_search",
    assisted_decoding="_assisted_decoding",
    should_compile="_valid_auto_compile_criteria",
)


def prompt_mask_length(config: GenerationConfig) -> int:
    """The prompt's length with any cached tokens. `generate()` notes it before it drops a mask that is all ones."""
    return config._mask_length


def pad_token(config: GenerationConfig) -> int | None:
    """The padding id as `generate()` has settled it."""
    return None if config._pad_token_tensor is None else int(config._pad_token_tensor)


def is_from_caller(cache: Cache) -> bool:
    """Whether the caller of `generate()` passed this cache, and so may read it afterwards."""
    return getattr(cache, "_is_user_defined", False)


require(PreTrainedModel, "_from_config", "_load_pretrained_model", "_grouped_mm_can_dispatch", "_hf_peft_config_loaded")


class LoadingSteps(PreTrainedModel):
    def after_auto_from_config(self) -> None:
        """Runs on a model that an Auto class's `from_config` has built."""

    @classmethod
    def _from_config(cls, config: Any, **kwargs: Any) -> Any:
        if isinstance(model := super()._from_config(config, **kwargs), LoadingSteps):
            model.after_auto_from_config()
        return model

    def load_weights(self, state_dict: dict[str, Tensor] | None, files: list[str] | None, load_config: Any) -> Any:
        """Fill an empty model. Returns the loading report and the index of weights offloaded to disk."""
        return PreTrainedModel._load_pretrained_model(self, state_dict, files, load_config)

    @staticmethod
    def _load_pretrained_model(
        model: Any, state_dict: Any, checkpoint_files: Any, load_config: Any, expected_keys: list[str] | None = None
    ) -> Any:
        if expected_keys is None:
            return model.load_weights(state_dict, checkpoint_files, load_config)
        # Only an adapter's loading names its keys.
        return PreTrainedModel._load_pretrained_model(model, state_dict, checkpoint_files, load_config, expected_keys)

    def _grouped_mm_can_dispatch(self) -> bool:
        return True  # transformers would search this class's source file for the decorator of the stock experts


def is_from_auto_class(options: dict[str, Any]) -> bool:
    """Whether an Auto class has passed on these arguments of `from_pretrained`."""
    return bool(options.get("_from_auto"))


def has_loaded_adapter(model: Any) -> bool:
    """Whether transformers' own PEFT integration has put an adapter in it, so that saving writes only that."""
    return getattr(model, "_hf_peft_config_loaded", False)


def set_saved_conversions(model: PreTrainedModel, conversions: list[Any]) -> None:
    """`save_pretrained` runs these backwards."""
    model._weight_conversions = conversions


def list_class_name(table: str, model_class: type) -> None:
    """Add a class to the names behind an Auto table, such as `MODEL_MAPPING`, under a key that is no model type.

    `Trainer` shifts smoothed labels, and a model card gets its task, only if the class's name is there.
    """
    require(modeling_auto, f"{table}_NAMES")
    getattr(modeling_auto, f"{table}_NAMES")["mla_moe"] = model_class.__name__


def seek_no_adapter_in(is_file: Callable[[Any], bool]) -> None:
    """transformers looks for an adapter's config in every source, and takes any but a folder for a hub id."""
    require(peft_utils, "cached_file")
    fetch = peft_utils.cached_file
    peft_utils.cached_file = lambda source, *args, **kwargs: None if is_file(source) else fetch(source, *args, **kwargs)


Makers = Mapping[str, Callable[..., Any]]  # by method. One that returns None leaves the case to transformers.
_our_makers: ContextVar[dict[str, Makers]] = ContextVar("our_makers")
_changing_tables = threading.Lock()


class _Switch:
    """An entry in one of transformers' tables, which have one class for each method. Other models still get theirs."""

    def __init__(self, stock: Any, table: str, method: str) -> None:
        self.stock, self.table, self.method = stock, table, method

    def _ours(self, *args: Any, **kwargs: Any) -> Any:
        make = _our_makers.get({}).get(self.table, {}).get(self.method)
        return make and make(*args, **kwargs)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return (self.table == "quantizers" and self._ours(*args, **kwargs)) or self.stock(*args, **kwargs)

    def from_dict(self, settings: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        return self._ours(settings) or self.stock.from_dict(settings, *args, **kwargs)


@contextmanager
def loading_with(quantizers: Makers, configs: Makers) -> Iterator[None]:
    """In this block, and in this thread alone, `from_pretrained` makes its quantizer and that one's config by these."""
    makers = {"quantizers": quantizers, "configs": configs}
    with _changing_tables:
        for name, table in zip(makers, (AUTO_QUANTIZER_MAPPING, AUTO_QUANTIZATION_CONFIG_MAPPING), strict=True):
            for method in makers[name]:
                if not isinstance(table[method], _Switch):
                    table[method] = _Switch(table[method], name, method)
    token = _our_makers.set(makers)
    try:
        yield
    finally:
        _our_makers.reset(token)
