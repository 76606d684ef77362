"""What a server loads: a model of the family, or an adapter, or a model and several adapters beside it."""

import logging
import re
from functools import partial
from pathlib import Path
from typing import Any

from mla_moe.configuration import MlaMoeConfig
from mla_moe.loading import ModelSource, without_peft_wrapper
from mla_moe.modeling.generation.mixed_adapters import mix_adapters
from mla_moe.modeling.lora.factors import INITS_THAT_READ_NO_WEIGHT
from mla_moe.serving.settings import Settings

# Loading any other tensor could overwrite the base's own.
_MIXABLE = re.compile(r"\.layers\.\d+\..*(\.lora_[AB]\.weight|mlp\.gate\.(weight|e_score_correction_bias))$")
_ALONE = "Serve it as the model, or merge it with mla-moe convert."

logger = logging.getLogger(__name__)


class ServedModel(ModelSource):
    """The model that `settings` names, with its `adapters` by name. Constructing this reads only configs."""

    def __init__(self, settings: Settings, device_map: str | None = None) -> None:
        super().__init__(settings.model, dtype=settings.dtype, device_map=device_map)
        if not isinstance(self.config, MlaMoeConfig):
            raise ValueError(f"{self.base} is a {self.config.model_type} model. Convert it first with mla-moe convert.")
        self.adapters = {name: ModelSource(folder) for name, folder in settings.adapter}
        if self.adapters and self.is_adapter:
            raise ValueError(f"{self.name} is an adapter itself. With --adapter, serve its base, {self.base}.")
        for adapter in self.adapters.values():
            _check_settings(adapter)

    def load(self) -> Any:
        model = self.model()
        if without_peft_wrapper(model).base_model.rotary_emb.depends_on_length:
            raise ValueError("A RoPE scaling that depends on the length cannot be served: rows would share one length.")
        if self.adapters:
            mix_adapters(model, {name: partial(self._apply, each) for name, each in self.adapters.items()})
        return model

    def _apply(self, adapter: ModelSource, model: Any) -> None:
        if other := next((name for name in adapter.adapter_weights() if not _MIXABLE.search(name)), None):
            raise ValueError(f"{adapter.name} cannot share a batch, since it holds {other}. {_ALONE}")
        tokenizer, own = self.tokenizer(), adapter.tokenizer() if adapter.has_own_tokenizer else None
        if own is not None and (own.get_vocab(), own.chat_template) != (tokenizer.get_vocab(), tokenizer.chat_template):
            raise ValueError(f"{adapter.name} has other tokens or another chat template than {self.name}. {_ALONE}")
        if Path(adapter.base).resolve() != Path(self.name).resolve():
            logger.warning("%s was trained on %s, and is served on %s.", adapter.name, adapter.base, self.name)
        adapter.apply_adapter(model)


def _check_settings(adapter: ModelSource) -> None:
    if not (settings := adapter.adapter_settings):
        raise ValueError(f"{adapter.name} is no adapter: it has no adapter_config.json.")
    is_plain = settings.get("peft_type") == "LORA" and not (
        settings.get("use_dora") or settings.get("layer_replication")
    )
    if not is_plain or settings.get("init_lora_weights", True) not in INITS_THAT_READ_NO_WEIGHT:
        raise ValueError(f"{adapter.name} cannot share a batch, since it is not plain LoRA. {_ALONE}")
