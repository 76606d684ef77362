"""The small layers: projections, RMSNorm and the SwiGLU MLP."""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module

from mla_moe.modeling import kernels
from mla_moe.modeling.kernels.dispatch import kernels_for
from mla_moe.modeling.kernels.fp8_training import fp8_linear, fp8_swiglu
from mla_moe.modeling.scaled import ScalableModule, operand


class Linear(ScalableModule, nn.Linear):
    matrices: ClassVar = {"weight": 1}

    def forward(self, x: Tensor) -> Tensor:
        if self.training and self.fp8_products:
            out = fp8_linear(x, self.weight, self.fp8_products.power_of_two)
            return out if self.bias is None else out + self.bias.to(out.dtype)
        return kernels.linear(x, operand(self), self.bias)


def has_hooks(module: nn.Module) -> bool:
    """transformers' own hooks don't count: they stay installed, and act only when outputs are asked for."""
    hooks = module._forward_hooks
    return bool(
        (hooks and any(getattr(hook, "__name__", None) != "output_capturing_hook" for hook in hooks.values()))
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or torch_module._global_forward_hooks
        or torch_module._global_forward_pre_hooks
    )


def is_unhooked(module: nn.Module) -> bool:
    """Whether a call runs only its class's `forward`, which offloading, for one, replaces."""
    return "forward" not in module.__dict__ and not has_hooks(module)


def is_bare(layer: nn.Module) -> bool:
    """Whether calling `layer` only multiplies by its weight, so that a coarser op may read its `operand` instead.

    Adapters and other libraries' quantisers replace the module or its weight.
    """
    return (
        type(layer) is Linear
        and is_unhooked(layer)
        and type(layer._parameters.get("weight")) is nn.Parameter
        and layer._parameters["bias"] is None
    )


def plain_adapters(layer: Any) -> list[str] | None:
    """The active adapters, if `layer` is PEFT's LoRA and a call only adds their products to its `base_layer`'s."""
    is_lora = any(
        kind.__name__ == "Linear" and kind.__module__ == "peft.tuners.lora.layer" for kind in type(layer).__mro__
    )
    if not (is_lora and is_unhooked(layer)):
        return None
    if layer.merged or layer.disable_adapters:
        return None if layer.merged and layer.disable_adapters else []
    names = [name for name in layer.active_adapters if name in layer.lora_A]
    for name in names:
        dropout, factors = layer.lora_dropout[name], (layer.lora_A[name], layer.lora_B[name])
        if (
            (dropout.training and isinstance(dropout, nn.Dropout))
            or name in layer.lora_variant
            or layer.lora_bias[name]
        ):
            return None
        if not (is_unhooked(dropout) and all(type(each) is nn.Linear and is_unhooked(each) for each in factors)):
            return None
    return names


def project(layer: Any, x: Tensor) -> Tensor:
    """`layer(x)`. On the CPU's kernels, plain LoRA is applied without its wrapper, so that a step can be replayed."""
    if type(layer) is Linear or not (x.is_cpu and kernels_for(x)) or (names := plain_adapters(layer)) is None:
        return layer(x)
    out = layer.base_layer(x)
    for name in names:
        a, b = layer.lora_A[name].weight, layer.lora_B[name].weight * layer.scaling[name]
        out = kernels.add_low_rank(out, x, kernels.constant(a), kernels.constant(b))
    return out


class RMSNorm(nn.Module):
    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        return kernels.rms_norm(x, self.weight, self.eps)


class MLP(nn.Module):
    def __init__(self, hidden_size: int, width: int) -> None:
        super().__init__()
        self.gate_proj = Linear(hidden_size, width, bias=False)
        self.up_proj = Linear(hidden_size, width, bias=False)
        self.down_proj = Linear(width, hidden_size, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        gate, up, down = self.gate_proj, self.up_proj, self.down_proj
        if is_bare(gate) and is_bare(up) and is_bare(down):
            if self.training and down.fp8_products:
                return fp8_swiglu(x, gate.weight, up.weight, down.weight)
            return kernels.swiglu(x, operand(gate), operand(up), operand(down))
        return project(down, kernels.gated(project(gate, x), project(up, x)))
