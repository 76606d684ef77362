"""Numba kernels for the ops, on fp32, bf16 and FP8 weights. They add in fp32.

A token's result does not depend on the other tokens of its call or on the count of threads, to the last bit. So neither
batching nor drafting can tip a near-tie.
"""

from mla_moe.modeling.kernels.cpu.attention import attention, latent_attention
from mla_moe.modeling.kernels.cpu.dense import add_low_rank, linear, rms_norm, rotate
from mla_moe.modeling.kernels.cpu.elementwise import add, gated, join, store
from mla_moe.modeling.kernels.cpu.experts import adapted_experts, routed_experts, swiglu
from mla_moe.modeling.kernels.cpu.routing import route
from mla_moe.modeling.kernels.cpu.tape import Tape, constant

__all__ = [
    "Tape",
    "adapted_experts",
    "add",
    "add_low_rank",
    "attention",
    "constant",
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
