"""Reads the factors out of PEFT's wrappers, where calling a wrapper would cost far more than its factors.

Around the routed experts, it adds a full-size change to every expert, and autograd then builds that change's gradient.
Around attention's up-projection, it would have to be called on the whole cache.
"""

from typing import Any

import torch
from torch import Tensor, nn

from mla_moe.modeling.kernels import constant
from mla_moe.modeling.kernels.experts import LowRank
from mla_moe.modeling.kernels.fp8 import BlockScaled, Weight, dequantize
from mla_moe.modeling.kernels.groups import SIDE_MULTIPLE
from mla_moe.modeling.layers import is_bare, is_unhooked, plain_adapters
from mla_moe.modeling.scaled import operand


def effective_weight(layer: Any) -> Weight | None:
    """The matrix that calling `layer` multiplies by, if it is a bare projection or plain LoRA on one."""
    if is_bare(layer):
        return operand(layer)
    if (names := plain_adapters(layer)) is None or not is_bare(layer.base_layer):
        return None
    weight = operand(layer.base_layer)
    if not names:
        return weight
    if isinstance(weight, BlockScaled):
        weight = dequantize(weight, layer.base_layer.compute_dtype)
    return constant(sum(map(layer.get_delta_weight, names), weight).to(weight.dtype))


def _is_passable(module: Any) -> bool:
    """Whether it wraps a parameter, and need not run. A call with merged adapters disabled would undo the merge."""
    is_wrapper = type(module).__name__ == "ParamWrapper"
    return is_wrapper and is_unhooked(module) and not (module.merged and module.disable_adapters)


def _active(wrapper: Any) -> list[str]:
    active = [] if wrapper.merged or wrapper.disable_adapters else wrapper.active_adapters
    return [name for name in active if name in wrapper.lora_A]


def unwrap_router(module: Any) -> tuple[nn.Module, list[Tensor]]:
    """The router inside, and what its adapters add to its weight. A wrapper that must run is left on."""
    if _is_passable(module) and module.parameter_name == "weight":
        return module.base_layer, [module.get_delta_weight(name) for name in _active(module)]
    return module, []


def unwrap(module: Any) -> tuple[nn.Module, dict[str, LowRank]]:
    """The module inside, and the active change to each of its stacks. A wrapper that must run is left on."""
    outer = module
    changes: dict[str, LowRank] = {}
    while _is_passable(module) and module.parameter_name not in changes:
        changes |= active_change(module)
        module = module.base_layer
    return (outer, {}) if type(module).__name__ == "ParamWrapper" else (module, changes)


def active_change(wrapper: Any) -> dict[str, LowRank]:
    """What one wrapper adds, under the name of its stack."""
    factors = [wrapper.get_delta_factors(name) for name in _active(wrapper)]
    return {wrapper.parameter_name: _stacked(factors)} if factors else {}


def _stacked(factors: list[tuple[Tensor, Tensor, float]]) -> LowRank:
    """The sum of several adapters is one adapter of their total rank."""
    a_parts, b_parts = [a for _, a, _ in factors], [b * scale for b, _, scale in factors]
    (experts, _, inputs), outputs = a_parts[0].shape, b_parts[0].shape[1]
    if spare := -sum(a.shape[1] for a in a_parts) % SIDE_MULTIPLE:
        a_parts.append(a_parts[0].new_zeros(experts, spare, inputs))
        b_parts.append(b_parts[0].new_zeros(experts, outputs, spare))
    a = a_parts[0] if len(a_parts) == 1 else torch.cat(a_parts, 1)
    return LowRank(constant(a), constant(torch.cat(b_parts, 2).contiguous()))
