"""The ops that treat every token alike: projection, RMSNorm, SwiGLU and RoPE."""

from contextlib import nullcontext

import torch
import torch.nn.functional as F
from torch import Tensor

from mla_moe.modeling.kernels.backends import accelerated
from mla_moe.modeling.kernels.elementwise import gated
from mla_moe.modeling.kernels.matmul import matmul
from mla_moe.modeling.kernels.weight_gradients import may_defer, splittable_matmul
from mla_moe.modeling.kernels.weights import Weight


@accelerated
def linear(x: Tensor, weight: Weight, bias: Tensor | None) -> Tensor:
    out = splittable_matmul(x, weight) if may_defer(weight) else matmul(x, weight)
    return out if bias is None else out + bias.to(out.dtype)


@accelerated
def add_low_rank(base: Tensor, x: Tensor, a: Tensor, b: Tensor, scale: float) -> Tensor:
    return base.add(F.linear(F.linear(x.to(a.dtype), a), b), alpha=scale).to(base.dtype)


@accelerated
def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    # A GPU's autocast would give fp32, and the residual stream would follow.
    with torch.autocast("cuda", enabled=False) if x.is_cuda else nullcontext():
        return F.rms_norm(x.to(weight.dtype), weight.shape, weight, eps)


@accelerated
def swiglu(x: Tensor, gate: Weight, up: Weight, down: Weight) -> Tensor:
    return linear(gated(linear(x, gate, None), linear(x, up, None)), down, None)


@accelerated
def rotate(
    query: Tensor,  # [batch, tokens, heads, nope + rope]
    key: Tensor,  # [batch, tokens, rope]
    rotation: Tensor,  # [batch or 1, tokens, rope], fp32: the cosines, then the sines
    interleaved: bool,
) -> tuple[Tensor, Tensor]:
    """Turn the key and the last channels of each query head.

    However the pairs come in, they leave as all first members, then all second members, as in transformers' cache.
    """

    def turn(x: Tensor, rotation: Tensor) -> Tensor:
        cos, sin = rotation.chunk(2, -1)
        first, second = x.unflatten(-1, (-1, 2)).unbind(-1) if interleaved else x.chunk(2, -1)
        return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).to(x.dtype)

    rope = key.shape[-1]
    unturned, turned = query.split([query.shape[-1] - rope, rope], -1)
    return torch.cat([unturned, turn(turned, rotation[:, :, None])], -1), turn(key, rotation)
