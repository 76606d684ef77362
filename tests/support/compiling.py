"""Compiles each Triton kernel for a GPU that need not be here, as a real call would. Usage: compiling.py CAPABILITY

It prints each kernel's name and its bytes of shared memory.
"""

import sys
from types import SimpleNamespace

import torch
import triton
from gguf import GGMLQuantizationType as Kind
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from mla_moe.modeling.kernels import cuda, fp8, int4
from mla_moe.modeling.kernels.experts import LowRank
from mla_moe.modeling.kernels.ggml import GgmlWeight, row_bytes
from mla_moe.modeling.kernels.metadata import AttentionMetadata
from mla_moe.modeling.kernels.routing import RoutingRule

CAPABILITY, run = int(sys.argv[1]), JITFunction.run


def compile_instead(kernel, *args, warmup, **options):
    print(kernel.__name__, run(kernel, *args, warmup=True, **options).metadata.shared)


def half(*shape):
    return torch.zeros(shape, dtype=torch.bfloat16, requires_grad=True)


@torch.no_grad()
def decode():
    x, query, up = half(1, 600), half(1, 1, 16, 192), half(16 * 256, 512)
    cuda.linear(x, half(8, 600), half(8))
    cuda.rms_norm(x, x[0], 1e-6)
    cuda.rotate(query, half(1, 1, 64), torch.zeros(1, 1, 64), True)
    routing = cuda.route(x, half(12, 600), torch.zeros(12), RoutingRule(3, 4, 2, True, 2.5))
    cuda.routed_experts(x, routing.chosen, routing.gates, half(12, 48, 600), half(12, 600, 24))
    padded = AttentionMetadata(1, torch.tensor([70]), torch.ones(1, 99, dtype=torch.bool))
    cuda.latent_attention(query, half(1, 99, 512), half(1, 99, 64), up, padded, 0.1)
    paged = AttentionMetadata(2, torch.tensor([70]), slots=torch.arange(99)[None])
    cuda.store(half(99, 512), half(1, 2, 512), paged)
    cuda.latent_attention(half(1, 2, 16, 192), half(99, 512), half(99, 64), up, paged, 0.1)


@torch.no_grad()
def decode_quantized():
    """Between them, the two types of block have every kind of field."""
    blocks = (
        GgmlWeight(torch.zeros(8, row_bytes(256, kind), dtype=torch.uint8), kind) for kind in (Kind.Q5_K, Kind.Q6_K)
    )
    for weight in (fp8.quantize(half(8, 256)), int4.quantize(half(8, 256), torch.bfloat16), *blocks):
        assert cuda.linear(half(1, 256), weight, None) is not None


def train():
    gates, chosen = torch.rand(9, 3).topk(2)
    experts = half(9, 384), chosen, gates, half(3, 512, 384), half(3, 384, 256)
    changes = LowRank(half(3, 16, 384), half(3, 512, 16)), None
    cuda.adapted_experts(*experts, *changes).sum().backward()
    if CAPABILITY >= 90:
        cuda.fp8_experts(*experts).sum().backward()


target = GPUTarget("cuda", CAPABILITY, 32)
answers = {"get_current_target": lambda: target, "get_current_device": lambda: 0, "get_current_stream": lambda _: 0}
triton.runtime.driver.set_active(SimpleNamespace(**answers))
JITFunction.run = compile_instead
decode()
decode_quantized()
train()
