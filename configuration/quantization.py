"""A config's `quantization_config`. The formats that we read ourselves are in `modeling/quantization/`."""

from typing import Any

from transformers.quantizers.auto import AUTO_QUANTIZATION_CONFIG_MAPPING
from transformers.utils.quantization_config import QuantizationMethod

RELEASED_FP8 = {"activation_scheme": "dynamic", "fmt": "e4m3", "quant_method": "fp8", "weight_block_size": [128, 128]}


def settings_of(config: Any) -> dict[str, Any]:
    """A config's `quantization_config`, which may be absent, a dict or an object."""
    return dict(getattr(config, "quantization_config", None) or {})


def check_quantization(settings: dict[str, Any]) -> None:
    """transformers would skip a method that it does not know, and take the quantized numbers for weights."""
    method = settings.get("quant_method")
    if method is not None and method not in (*QuantizationMethod, *AUTO_QUANTIZATION_CONFIG_MAPPING):
        raise ValueError(f"quantization_config has an unknown quant_method, {method!r}.")


def check_fp8_variant(settings: dict[str, Any]) -> None:
    """Of FP8, we implement DeepSeek's variant alone."""
    for name, only in (RELEASED_FP8 | {"expert_dtype": "fp8"}).items() if settings.get("quant_method") == "fp8" else ():
        value = settings.get(name, only)
        if (list(value) if isinstance(value, tuple) else value) != only:
            raise ValueError(f"quantization_config's {name} must be {only!r}: {value!r} is not implemented.")
