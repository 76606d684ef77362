"""Numba kernels for the ops, on fp32, bf16, FP8, int4 and llama.cpp's block formats. They accumulate in fp32.

Each takes the arguments of its torch reference in `kernels/`, and returns None for an input that it declines. Where a
NaN or an infinity reaches the reference's result, it reaches the kernel's too.

With llama.cpp's formats, inference rounds the activations to 8 bits, as llama.cpp does, and multiplies integers.

The kernels are batch-invariant: a token's result does not depend on the other tokens or on the thread count, to the
last bit. So neither batching nor speculative decoding can change a near-tie.
"""

from mla_moe.modeling.kernels.cpu.attention import attention, latent_attention
from mla_moe.modeling.kernels.cpu.dense import add_low_rank, linear, rms_norm, rotate
from mla_moe.modeling.kernels.cpu.dequantizing import dequantize
from mla_moe.modeling.kernels.cpu.elementwise import add, gated, join, store
from mla_moe.modeling.kernels.cpu.experts import adapted_experts, routed_experts, swiglu
from mla_moe.modeling.kernels.cpu.routing import route
from mla_moe.modeling.kernels.cpu.tape import Tape, constant
from mla_moe.modeling.kernels.cpu.training import fused_group

__all__ = [
    "Tape",
    "adapted_experts",
    "add",
    "add_low_rank",
    "attention",
    "constant",
    "dequantize",
    "fused_group",
    "gated",
    "join",
    "latent_attention",
    "linear",
    "rms_norm",
    "rotate",
    "route",
    "routed_experts",
    "store",
    "swiglu",
]
