"""Matmuls over many tokens, by the fastest routine that torch has for the CPU at hand."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from mla_moe.modeling.compat.torch_internals import onednn_linear
from mla_moe.modeling.kernels.backends import is_tracing
from mla_moe.modeling.kernels.weights import QuantizedWeight, Weight

_cpu = torch.cpu.get_capabilities()
# Without these instructions, torch multiplies bf16 matrices many times slower than fp32 ones.
CPU_HAS_BF16 = any(_cpu.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))
# torch's fp32 default, MKL, leaves AVX-512 unused on AMD processors. oneDNN uses it.
_PREFER_ONEDNN = (
    "AMD" in _cpu.get("cpu_name", "") and bool(_cpu.get("avx512_f")) and torch.backends.mkldnn.is_available()
)
_MIN_ONEDNN_SIDE = 64
_FRESH_PAGES_BYTES = 2**25  # from here on, the C library maps new pages for each allocation


def compute_dtype(x: Tensor) -> torch.dtype:
    """The dtype that a product on `x` runs in."""
    device = x.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else x.dtype


def _in_huge_pages(allocate: Any, shape: Sequence[int], dtype: torch.dtype) -> Tensor | None:
    """A large tensor on the CPU. NumPy asks for huge pages, while torch would fault on every small one."""
    size = math.prod(shape) * dtype.itemsize
    return torch.from_numpy(allocate(size, np.uint8)).view(dtype).view(shape) if size >= _FRESH_PAGES_BYTES else None


def zeros_like(like: Tensor, dtype: torch.dtype) -> Tensor:
    """Where a large product accumulates."""
    out = _in_huge_pages(np.zeros, like.shape, dtype) if like.is_cpu else None
    return like.new_zeros(like.shape, dtype=dtype) if out is None else out


def empty(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Where a CPU kernel writes."""
    out = _in_huge_pages(np.empty, shape, dtype)
    return torch.empty(shape, dtype=dtype, device="cpu") if out is None else out


def matmul(x: Tensor, weight: Weight) -> Tensor:
    """`x @ weight.T`, like `F.linear`."""
    if not isinstance(weight, Tensor):
        return _DequantizingMatmul.apply(x.to(compute_dtype(x)), weight)
    if not x.is_cpu or type(weight) not in (Tensor, torch.nn.Parameter) or is_tracing():
        return F.linear(x, weight)
    if x.ndim > 2:  # on a slice, torch would take a batched product, and copy the weight for it
        return matmul(x.flatten(0, -2), weight).unflatten(0, x.shape[:-1])
    dtype = compute_dtype(x)
    if dtype == torch.bfloat16 and not CPU_HAS_BF16:
        return _CpuMatmul.apply(x.to(dtype), weight.to(dtype))
    if dtype == weight.dtype == torch.float32 and _suits_onednn(x, weight):
        return _CpuMatmul.apply(x, weight)
    return F.linear(x, weight)


def _suits_onednn(x: Tensor, weight: Tensor) -> bool:
    return _PREFER_ONEDNN and min(weight.shape) >= _MIN_ONEDNN_SIDE and x.numel() >= _MIN_ONEDNN_SIDE * weight.shape[1]


class _DequantizingMatmul(torch.autograd.Function):
    """Dequantizes again in backward, so that no plain copy of the weight outlives a call."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: QuantizedWeight) -> Tensor:
        ctx.weight = weight
        if not x.numel():  # such as the logits of a training step
            return x.new_zeros(*x.shape[:-1], weight.shape[0])
        return matmul(x, weight.dequantize(x.dtype))

    @staticmethod
    def backward(ctx: Any, *output_grads: Tensor) -> tuple[Tensor, None]:
        (grad,) = output_grads
        return matmul(grad, ctx.weight.dequantize(grad.dtype).T), None


class _CpuMatmul(torch.autograd.Function):
    """Runs in fp32, and saves its operands as they came."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        with torch.autocast("cpu", enabled=False):
            if _suits_onednn(x, weight):
                return onednn_linear(x.float(), weight.float()).to(x.dtype)
            return F.linear(x.float(), weight.float()).to(x.dtype)

    @staticmethod
    def backward(ctx: Any, *output_grads: Tensor) -> tuple[Tensor | None, Tensor | None]:
        (x, weight), (grad,) = ctx.saved_tensors, output_grads
        x_grad = matmul(grad, weight.T) if ctx.needs_input_grad[0] else None
        return x_grad, None if x is None else matmul(grad.reshape(-1, len(weight)).T, x.reshape(-1, x.shape[-1]).T)
