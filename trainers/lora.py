"""What LoRA adapts when a `LoraConfig` names no targets: every projection and expert, but not the routers."""

import copy
from typing import Any

DEFAULT_TARGETS = frozenset(
    {"q_proj", "q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj", "o_proj"}
    | {"gate_proj", "up_proj", "down_proj", "eh_proj"}
)


def with_default_targets(peft_config: Any) -> Any:
    if getattr(peft_config, "peft_type", None) != "LORA" or peft_config.target_modules or peft_config.target_parameters:
        return peft_config
    peft_config = copy.deepcopy(peft_config)
    peft_config.target_modules = set(DEFAULT_TARGETS)
    return peft_config
