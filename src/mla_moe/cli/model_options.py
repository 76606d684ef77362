"""How a training command loads and adapts its model, in the flags of TRL's `ModelConfig`."""

from dataclasses import dataclass, field, fields, replace
from importlib.util import find_spec
from typing import Any

import trl

from mla_moe.configuration.options import setting
from mla_moe.loading import ModelSource

_LORA_PREFIXES = ("lora_", "use_rslora", "use_dora")


@dataclass
class ModelOptions(trl.ModelConfig):
    dtype: str = field(default="auto", metadata={"choices": ["auto", "bfloat16", "float32"]})
    lora_dropout: float = setting(0.0, "Dropout on the adapter's input.")

    def loading(self, model: str) -> dict[str, Any]:
        """The arguments of `from_pretrained`."""
        if self.model_name_or_path not in (None, model):
            raise ValueError(f"The model is {model}, but model_name_or_path is {self.model_name_or_path}.")
        quantization = trl.get_quantization_config(replace(self, dtype="bfloat16") if self.dtype == "auto" else self)
        if quantization and not (self.use_peft or ModelSource(model).is_adapter):
            raise ValueError("A model in 4 or 8 bits trains only through an adapter, so pass --use_peft.")
        given = {"revision": self.model_revision, "attn_implementation": self.attn_implementation}
        given |= {"quantization_config": quantization}
        return {"dtype": self.dtype} | {name: value for name, value in given.items() if value is not None}

    def peft_config(self, task_type: str = "CAUSAL_LM") -> object:
        if not self.use_peft:
            lora_fields = (each for each in fields(self) if each.name.startswith(_LORA_PREFIXES))
            if any(getattr(self, each.name) != each.default for each in lora_fields):
                raise ValueError("The LoRA flags take effect only with --use_peft.")
            return None
        if not find_spec("peft"):
            raise ValueError("--use_peft needs PEFT: install mla-moe with its [lora] extra.")
        config = trl.get_peft_config(self)
        config.task_type = task_type
        return config
