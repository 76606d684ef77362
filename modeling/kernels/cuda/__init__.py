"""Triton kernels for decoding on a GPU. None makes the host wait, so a whole step can be captured as a CUDA graph.

Like the CPU kernels, they compute in fp32 and round once. Products over many tokens are left to cuBLAS.
"""

from mla_moe.modeling.kernels.cuda.attention import latent_attention
from mla_moe.modeling.kernels.cuda.dense import linear, rms_norm, rotate
from mla_moe.modeling.kernels.cuda.experts import routed_experts, swiglu
from mla_moe.modeling.kernels.cuda.routing import route

__all__ = ["latent_attention", "linear", "rms_norm", "rotate", "route", "routed_experts", "swiglu"]
