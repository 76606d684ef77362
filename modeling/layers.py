"""The small layers: projections, the embedding, RMSNorm and the SwiGLU MLP.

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


def effective_weight(layer: Any) -> Any:
    """The matrix that calling `layer` multiplies by, if it is a bare projection or plain LoRA on one.

    A layer with several adapters gives a list: each run of the batch's rows, with its matrix.
    """
    if (weight := bare_weight(layer)) is not None:
        return weight
    if hasattr(type(layer), "weights_by_rows"):
        return layer.weights_by_rows()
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


def scaled(x: Tensor, factor: float) -> Tensor:
    return x if factor == 1 else kernels.scale(x, factor)


class ScaledEmbedding(nn.Embedding):
    def __init__(self, vocab_size: int, width: int, padding_idx: int | None, scale: float) -> None:
        super().__init__(vocab_size, width, padding_idx)
        self.embed_scale = scale  # PEFT scales an adapter's share by the attribute of this name

    def forward(self, ids: Tensor) -> Tensor:
        return super().forward(ids) * self.embed_scale


def embedding(vocab_size: int, width: int, padding_idx: int | None, scale: float) -> nn.Embedding:
    sizes = vocab_size, width, padding_idx
    return nn.Embedding(*sizes) if scale == 1 else ScaledEmbedding(*sizes, scale)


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
