"""The small layers: projections, RMSNorm and the SwiGLU MLP.

A projection is exactly an `nn.Linear`, since bitsandbytes, `torch.ao` and parts of PEFT take nothing else. While nobody
has replaced or hooked one, our ops read its weight and do not call it.
"""

from typing import Any

import torch
from torch import Tensor, nn

from mla_moe.modeling import kernels
from mla_moe.modeling.compat.accelerate_internals import runs_own_forward
from mla_moe.modeling.kernels.backends import is_tracing
from mla_moe.modeling.kernels.weights import Weight
from mla_moe.modeling.lora.factors import has_active_dropout, plain_adapters
from mla_moe.modeling.quantization.modules import QuantizedLinear


def plain_weight(layer: Any) -> Weight | None:
    """The weight, if calling `layer` would only multiply by it and add any bias."""
    kind = type(layer)
    if (kind is nn.Linear or kind is QuantizedLinear) and runs_own_forward(layer):
        weight = layer.weight
        if type(weight) in (nn.Parameter, Tensor):  # other libraries' quantizers use subclasses
            return weight if kind is nn.Linear else layer.operand()
    return None


def bare_weight(layer: Any) -> Weight | None:
    """The same, for an op that takes no bias."""
    weight = plain_weight(layer)
    return None if weight is None or layer.bias is not None else weight


def effective_weight(layer: Any) -> Weight | None:
    """The matrix that calling `layer` multiplies by, if it is a bare projection or plain LoRA on one."""
    if (weight := bare_weight(layer)) is not None:
        return weight
    if (names := plain_adapters(layer)) is None or has_active_dropout(layer, names):
        return None
    if (weight := bare_weight(layer.base_layer)) is None or not names:
        return weight
    if not isinstance(weight, Tensor):
        weight = weight.dequantize(layer.base_layer.compute_dtype)
    return kernels.constant(sum(map(layer.get_delta_weight, names), weight).to(weight.dtype))


def project(layer: Any, x: Tensor) -> Tensor:
    """`layer(x)`, on our ops where it is a plain projection or plain LoRA on one."""
    if (weight := plain_weight(layer)) is not None:
        return kernels.linear(x.to(layer.weight.device) if "forward" in layer.__dict__ else x, weight, layer.bias)
    if is_tracing() or (names := plain_adapters(layer)) is None:
        return layer(x)
    out = project(layer.base_layer, x)
    x = x.to(out.device)
    for name in names:
        dropped = (
            layer.lora_dropout[name](x.to(layer.lora_A[name].weight.dtype)) if has_active_dropout(layer, [name]) else x
        )
        a, b = kernels.constant(layer.lora_A[name].weight), layer.lora_B[name].weight
        out = kernels.add_low_rank(out, dropped, a, b, layer.scaling[name])
    return out


class RMSNorm(nn.Module):
    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))
        self.variance_epsilon = eps

    def forward(self, x: Tensor) -> Tensor:
        return kernels.rms_norm(x, self.weight, self.variance_epsilon)


class MLP(nn.Module):
    def __init__(self, hidden_size: int, width: int) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(hidden_size, width, bias=False)
        self.up_proj = nn.Linear(hidden_size, width, bias=False)
        self.down_proj = nn.Linear(width, hidden_size, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        gate, up, down = bare_weight(self.gate_proj), bare_weight(self.up_proj), bare_weight(self.down_proj)
        if gate is not None and up is not None and down is not None:
            return kernels.swiglu(x, gate, up, down)
        return project(self.down_proj, kernels.gated(project(self.gate_proj, x), project(self.up_proj, x)))
