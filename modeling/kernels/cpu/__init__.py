"""Numba kernels for the ops, on fp32 and bf16 weights. They compute in fp32 and round once, at the end.

With few tokens, an op costs the reading of its weights and the Python around it. So each op is one compiled call,
which reads every weight once.
"""

from mla_moe.modeling.kernels.cpu.attention import latent_attention
from mla_moe.modeling.kernels.cpu.dense import linear, rms_norm, rotate
from mla_moe.modeling.kernels.cpu.experts import routed_experts, swiglu
from mla_moe.modeling.kernels.cpu.routing import route

__all__ = ["latent_attention", "linear", "rms_norm", "rotate", "route", "routed_experts", "swiglu"]
