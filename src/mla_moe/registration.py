"""Makes transformers, and the libraries built on it, use our classes for the family's model types."""

import functools
import importlib
import sys
from typing import Any

import transformers
from transformers import AutoConfig, AutoTokenizer, PreTrainedConfig
from transformers.conversion_mapping import get_checkpoint_conversion_mapping, register_checkpoint_conversion_mapping
from transformers.models.auto import modeling_auto

from mla_moe.configuration.config import OUR_PREFIX, MlaMoeConfig
from mla_moe.configuration.family import FAMILY
from mla_moe.configuration.gguf_header import HUB_OPTIONS, find_gguf, is_gguf_path
from mla_moe.configuration.relative import RelativeConfig
from mla_moe.modeling.checkpoint.gguf.reader import config_of
from mla_moe.modeling.compat.transformers_internals import seek_no_adapter_in
from mla_moe.modeling.heads import (
    AUTO_TABLES,
    MlaMoeForCausalLM,
    MlaMoeForSequenceClassification,
    MlaMoeForTokenClassification,
)
from mla_moe.modeling.kernels import use_backend
from mla_moe.modeling.model import MlaMoeModel
from mla_moe.tokenization.from_gguf import tokenizer_of

__all__ = [
    "MlaMoeConfig",
    "MlaMoeForCausalLM",
    "MlaMoeForSequenceClassification",
    "MlaMoeForTokenClassification",
    "MlaMoeModel",
    "use_backend",
]

# These list some types' language models too.
_OTHER_TABLES = [f"MODEL_FOR_{task}_MAPPING" for task in ("PRETRAINING", "IMAGE_TEXT_TO_TEXT", "MULTIMODAL_LM")]
_NOT_FOR_TOKENIZERS = {"code_revision", "config", "dtype", "gguf_file", "quantization_config", "use_fast"}


def register() -> None:
    # Importing this replaces `sys.modules["transformers"]` with a new object, so it must come before the rebinding.
    importlib.import_module("transformers.processing_utils")
    # A library that was imported before that still holds the old one.
    held = (getattr(module, "__dict__", {}).get("transformers") for module in list(sys.modules.values()))
    packages = {sys.modules["transformers"], *(each for each in held if isinstance(each, type(transformers)))}
    for config_class in FAMILY:
        AutoConfig.register(config_class.model_type, config_class, exist_ok=True)
        # transformers stacks the experts of an outside class only under a mapping that was registered from outside.
        stock_type = config_class.model_type if issubclass(config_class, RelativeConfig) else MlaMoeConfig.model_type
        if stacking := get_checkpoint_conversion_mapping(stock_type):
            register_checkpoint_conversion_mapping(config_class.model_type, stacking, overwrite=True)
        for model_class, table in AUTO_TABLES.items():
            # Not the Auto class's own `register`, which allows a model class only one config class.
            getattr(transformers, table).register(config_class, model_class, exist_ok=True)
            # TRL looks up `architectures[0]` on the package. The stock class stays available in its own module.
            for package in packages:
                setattr(package, model_class.__name__.replace(OUR_PREFIX, config_class.stock_prefix), model_class)
        for table in _OTHER_TABLES:
            if config_class.model_type in getattr(modeling_auto, f"{table}_NAMES"):
                getattr(transformers, table).register(config_class, MlaMoeForCausalLM, exist_ok=True)
    _register_gguf()


def _register_gguf() -> None:
    """Answer for the family's GGUF files, and take the path of one wherever a folder would do. Others go to stock.

    transformers' tables of architectures would not serve: they see only one part of a split file, and their tokenizers
    have one splitting rule, where DeepSeek's have several.
    """
    stock_config, stock_tokenizer = PreTrainedConfig.get_config_dict.__func__, AutoTokenizer.from_pretrained.__func__

    @functools.wraps(stock_config)
    def get_config_dict(cls: type, pretrained_model_name_or_path: Any, **kwargs: Any) -> Any:
        if (header := find_gguf(pretrained_model_name_or_path, **kwargs)) is None:
            return stock_config(cls, pretrained_model_name_or_path, **kwargs)
        return config_of(header), _without_loading_options(kwargs)

    @functools.wraps(stock_tokenizer)
    def from_pretrained(cls: type, pretrained_model_name_or_path: Any, *inputs: Any, **kwargs: Any) -> Any:
        if (header := find_gguf(pretrained_model_name_or_path, **kwargs)) is None:
            return stock_tokenizer(cls, pretrained_model_name_or_path, *inputs, **kwargs)
        settings = _without_loading_options(kwargs)
        return tokenizer_of(header, **{name: settings[name] for name in settings.keys() - _NOT_FOR_TOKENIZERS})

    PreTrainedConfig.get_config_dict = classmethod(get_config_dict)
    AutoTokenizer.from_pretrained = classmethod(from_pretrained)
    seek_no_adapter_in(is_gguf_path)


def _without_loading_options(kwargs: dict[str, Any]) -> dict[str, Any]:
    used = (*HUB_OPTIONS, "trust_remote_code", "_from_auto", "_from_pipeline")
    return {name: value for name, value in kwargs.items() if name not in used}
