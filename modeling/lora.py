"""Importing this adapts PEFT to our models, and to them alone: LoRA on FP8 weights, and the stock name in saved files.

Its own layers take the FP8 values for the weights: they round the factors to FP8, and add to values without their
scales. Merging dequantises a layer, because most of an adapter's change is smaller than FP8's rounding.
"""

from typing import Any

from peft import PeftModel
from peft.tuners.lora import layer, model
from torch import Tensor, nn

from mla_moe.configuration.config import OUR_PREFIX, MlaMoeConfig
from mla_moe.modeling.adapters import active_change
from mla_moe.modeling.moe import Experts
from mla_moe.modeling.scaled import HOW_TO_DEQUANTIZE, ScalableModule

_INITS_THAT_READ_NO_WEIGHT = (True, False, "gaussian", "eva", "orthogonal", "nora")


class _OnFp8:
    get_base_layer: Any

    def update_layer(self, adapter_name: str, r: int, lora_alpha: int, config: Any, **kwargs: Any) -> None:
        reads_weight = (
            config.use_dora or config.kasa_config or config.init_lora_weights not in _INITS_THAT_READ_NO_WEIGHT
        )
        if reads_weight and self.get_base_layer().is_fp8:
            raise ValueError(
                f"DoRA, KaSA and an init_lora_weights made from the weights do not work on FP8. {HOW_TO_DEQUANTIZE}"
            )
        super().update_layer(adapter_name, r, lora_alpha, config, **kwargs)  # type: ignore[misc]

    def merge(self, *args: Any, **kwargs: Any) -> None:
        self.get_base_layer().dequantize()
        super().merge(*args, **kwargs)  # type: ignore[misc]


class Linear(_OnFp8, layer.Linear):
    pass


class ParamWrapper(_OnFp8, layer.ParamWrapper):  # PEFT knows this class by its name
    def get_param(self) -> Tensor:
        """For an FP8 stack, a stand-in with its shape and device, and the dtype that the factors should have."""
        stack, experts = super().get_param(), self.get_base_layer()
        return stack.new_empty((), dtype=experts.compute_dtype).expand(stack.shape) if experts.is_fp8 else stack

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        """Hand the factors down to the experts, with those of any wrapper outside this one."""
        if self.disable_adapters and self.merged:
            self.unmerge()
        if kwargs.get("adapter_names"):
            raise ValueError("LoRA on the experts does not take a batch of mixed adapters.")
        chosen, gates, *outer = args
        return self.base_layer(x, chosen, gates, dict(*outer) | active_change(self))


_dispatch_default = layer.dispatch_default


def _dispatch(target: Any, adapter_name: str, config: Any, parameter_name: str | None = None, **kwargs: Any) -> Any:
    base: nn.Module = target.get_base_layer() if isinstance(target, layer.LoraLayer) else target
    if not (isinstance(base, ScalableModule) and base.is_fp8):
        return _dispatch_default(target, adapter_name, config, parameter_name, **kwargs)
    if isinstance(base, Experts) != (parameter_name is not None):
        raise ValueError("On FP8 weights, name the experts' stacks in target_parameters, and layers in target_modules.")
    if parameter_name is None:
        return Linear(target, adapter_name, config=config, **kwargs)
    return ParamWrapper(target, adapter_name, parameter_name=parameter_name, config=config, **kwargs)


# PEFT takes custom layers only per `LoraConfig`, and a saved adapter's config cannot name any.
model.dispatch_default = _dispatch

_base_model_class = PeftModel._get_base_model_class


def _stock_class(self: PeftModel, is_prompt_tuning: bool = False) -> type:
    """An adapter with no task type names its base's class, and PEFT opens it only if that is from transformers."""
    found = _base_model_class(self, is_prompt_tuning)
    if not (found.__name__.startswith(OUR_PREFIX) and isinstance(self.config, MlaMoeConfig)):
        return found
    return type(found.__name__.replace(OUR_PREFIX, self.config.stock_prefix), (), {"__module__": "transformers"})


PeftModel._get_base_model_class = _stock_class  # type: ignore[method-assign]
