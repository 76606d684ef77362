"""What a LoRA config adapts: by default every projection and expert, but not the routers."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from mla_moe.configuration.config import MlaMoeConfig

logger = logging.getLogger(__name__)

_MLP_TARGETS = frozenset({"gate_proj", "up_proj", "down_proj"})
_INDEXER_TARGETS = {"wq_b", "wk", "weights_proj"}
_DEFAULT_TARGETS = _MLP_TARGETS | {
    "q_proj",
    "q_a_proj",
    "q_b_proj",
    "kv_a_proj_with_mqa",
    "kv_b_proj",
    "o_proj",
    "eh_proj",
}


@contextmanager
def resolving_targets(config: Any, model: Any) -> Iterator[None]:
    """Surrounds PEFT's translation of the MLPs' names into those of the experts' stacks.

    PEFT keeps a name only if all its layers are `nn.Linear`, so a second adapter would lose the dense and shared MLPs.
    The layers that are adapted already therefore shed their wrappers meanwhile.
    """
    if config.peft_type != "LORA" or not isinstance(getattr(model, "config", None), MlaMoeConfig):
        yield
        return
    if by_default := not (config.target_modules or config.target_parameters):
        config.target_modules = set(_DEFAULT_TARGETS) | (_INDEXER_TARGETS if model.config.extras().indexer else set())
    if config.use_dora:
        _leave_out_experts(config, model)
    adapted = {name: each for name, each in model.named_modules() if isinstance(_base_of(each), nn.Linear)}
    for name, layer in adapted.items():
        model.set_submodule(name, layer.get_base_layer())
    try:
        yield
    finally:
        for name, layer in adapted.items():
            model.set_submodule(name, layer)
    # PEFT translates names only for the model types that it lists.
    has_experts = any(name.endswith(".experts") for name, _ in model.named_modules())
    if by_default and has_experts and not (config.target_parameters or config.use_dora):
        config.target_parameters = {"experts.gate_up_proj", "experts.down_proj"}


def _base_of(module: Any) -> nn.Module | None:
    return module.get_base_layer() if hasattr(type(module), "get_base_layer") else None


def _leave_out_experts(config: Any, model: nn.Module) -> None:
    """Name the MLPs' layers with their parents, which the stacks of experts lack. PEFT has no DoRA for a stack."""
    targets = _DEFAULT_TARGETS if config.target_modules == "all-linear" else config.target_modules
    if isinstance(targets, str) or not (in_mlps := _MLP_TARGETS.intersection(targets or ())):
        return
    paths = (name.split(".") for name, _ in model.named_modules())
    config.target_modules = {*targets} - in_mlps | {".".join(path[-2:]) for path in paths if path[-1] in in_mlps}
    logger.warning("DoRA adapts linear layers alone, so the routed experts stay as they are.")
