"""The one loader of what a command calls its model: a folder, hub id or GGUF file of a model, or a PEFT adapter."""

import re
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from accelerate.utils import is_peft_model
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForSeq2SeqLM,
    AutoModelForSequenceClassification,
    PreTrainedConfig,
    PreTrainedTokenizerBase,
)
from transformers.utils import find_adapter_config_file

from mla_moe.configuration.gguf_header import is_gguf_path
from mla_moe.configuration.settings import read_settings
from mla_moe.tokenization.files import has_tokenizer, load_tokenizer

BASE_FIELD = "base_model_name_or_path"
_HUB_OPTIONS = ("revision", "token", "cache_dir", "local_files_only")
_VOCABULARY_MATRIX = re.compile(r"\.(embed_tokens|lm_head)(\.token_adapter)?(\.base_layer)?\.weight$")


def without_peft_wrapper(model: Any) -> Any:
    """The transformers model inside a `PeftModel`, with the adapter's layers still in it."""
    if not is_peft_model(model):
        return model
    if model.active_peft_config.is_prompt_learning:
        raise ValueError("An adapter that learns a prompt cannot be served or evaluated.")
    return model.get_base_model()


class ModelSource:
    """A model, or an adapter and its base. Constructing this reads only the adapter's config.

    Args:
        name: A folder, a hub id or a GGUF file.
        options: The arguments of `from_pretrained`.

    Attributes:
        base: The name of the model itself, which is `name` unless that is an adapter.
        adapter_file: The adapter's config file, if this is one.
        adapter_settings: That file's content.
    """

    def __init__(self, name: str, **options: Any) -> None:
        self.name = self.base = name
        self._options, self._hub_options = {"trust_remote_code": False} | options, _for_the_hub(options)
        file = None if is_gguf_path(name) else find_adapter_config_file(name, **self._hub_options)
        self.adapter_file, self.is_adapter = Path(file) if file else None, file is not None
        self.adapter_settings = read_settings(Path(file)) if file else {}
        if not self.is_adapter:
            return
        self.base = self.adapter_settings.get(BASE_FIELD, "")
        if not self.base:
            raise ValueError(f"The adapter {name} names no {BASE_FIELD}.")
        if not (Path(name).is_dir() and options.get("revision")):  # which a folder's can only mean for its base
            self._options["revision"] = self.adapter_settings.get("revision")

    @cached_property
    def config(self) -> PreTrainedConfig:
        """The base's config."""
        options = {name: value for name, value in self._options.items() if name not in ("dtype", "quantization_config")}
        try:
            return options.get("config") or AutoConfig.from_pretrained(self.base, **options)
        except OSError as error:
            if not self.is_adapter or Path(self.base).exists():
                raise
            cause = "" if Path(self.base).is_absolute() else f" {error}"  # it may be a hub id
            raise FileNotFoundError(f"The base model of {self.name}, {self.base}, is not there.{cause}") from error

    def tokenizer(self) -> PreTrainedTokenizerBase:
        """An adapter's own, or else its base's."""
        if self.is_adapter and not self.has_own_tokenizer and self.config:  # whose error names a missing base
            return load_tokenizer(self.base, **_for_the_hub(self._options))
        return load_tokenizer(self.name, **self._hub_options)

    def model(self, trainable: bool = False) -> Any:
        """The language model. An adapter comes as a `PeftModel`: merging would round it, and dequantize its base."""
        is_seq2seq = self.config.is_encoder_decoder
        model = (AutoModelForSeq2SeqLM if is_seq2seq else AutoModelForCausalLM).from_pretrained(
            self.base, **self._options
        )
        return self.apply_adapter(model, trainable) if self.is_adapter else model

    def apply_adapter(self, model: Any, trainable: bool = False) -> Any:
        """Put the adapter on a language model that is loaded already."""
        peft = self._peft()
        config = peft.PeftConfig.from_pretrained(self.name, **self._hub_options)
        task = "SEQ_2_SEQ_LM" if model.config.is_encoder_decoder else "CAUSAL_LM"
        if config.task_type not in (None, task):
            raise ValueError(f"{self.name} is an adapter for {config.task_type}, not for a language model.")
        config.task_type = task
        self._fit_vocabulary(model, self.adapter_weights())
        return peft.PeftModel.from_pretrained(
            model, self.name, is_trainable=trainable, config=config, **self._hub_options
        )

    def classifier(self) -> Any:
        """A trainable model with one score. A language model's adapter loses its head and MTP, and gets a new score."""
        options = self._options | {"num_labels": 1}
        model = AutoModelForSequenceClassification.from_pretrained(self.base, **options)
        if not self.is_adapter:
            return model
        peft, weights = self._peft(), self.adapter_weights()
        config = peft.PeftConfig.from_pretrained(self.name, **self._hub_options)
        config.task_type, config.inference_mode = "SEQ_CLS", False
        self._fit_vocabulary(model, weights)
        model = peft.get_peft_model(model, config)
        peft.set_peft_model_state_dict(model, peft.get_peft_model_state_dict(model) | weights)
        return model

    def adapter_weights(self) -> dict[str, Any]:
        return self._peft().load_peft_weights(self.name, "cpu", **self._hub_options)

    @cached_property
    def has_own_tokenizer(self) -> bool:
        return has_tokenizer(self.name, **self._hub_options)

    def _peft(self) -> Any:
        """PEFT is optional, and slow to import."""
        if not find_spec("peft"):
            raise ModuleNotFoundError(f"{self.name} is an adapter: install mla-moe with its [lora] extra.")
        import peft

        return peft

    def _fit_vocabulary(self, model: Any, weights: dict[str, Any]) -> None:
        """Training may have added tokens. An embedding that the adapter holds tells how many, or else its tokenizer."""
        size = model.config.get_text_config().vocab_size
        stored = next((len(each) for name, each in weights.items() if _VOCABULARY_MATRIX.search(name)), None)
        wanted = stored or max(size, len(self.tokenizer()) if self.has_own_tokenizer else 0)
        if wanted != size:
            model.resize_token_embeddings(wanted)


def _for_the_hub(options: dict[str, Any]) -> dict[str, Any]:
    return {name: options[name] for name in _HUB_OPTIONS if options.get(name) is not None}
