"""The coarse ops that the model is written in.

Each op is defined by its torch reference, in this folder. `cpu/` and `cuda/` hold kernels of the same names, which
`backends` prefers wherever they apply.
"""

from mla_moe.modeling.kernels.attention import attention, attention_with_weights, latent_attention
from mla_moe.modeling.kernels.backends import use_backend
from mla_moe.modeling.kernels.cross_entropy import linear_cross_entropy
from mla_moe.modeling.kernels.dense import add_low_rank, linear, rms_norm, rotate, swiglu
from mla_moe.modeling.kernels.elementwise import add, constant, gated, join, scale, store
from mla_moe.modeling.kernels.experts import adapted_experts, routed_experts
from mla_moe.modeling.kernels.indexer import layer_norm, rotate_leading, top_keys
from mla_moe.modeling.kernels.mixed_lora import add_mixed_lora, concatenate, mixed_experts
from mla_moe.modeling.kernels.routing import route
from mla_moe.modeling.kernels.sparse import sparse_latent_attention

__all__ = [
    "adapted_experts",
    "add",
    "add_low_rank",
    "add_mixed_lora",
    "attention",
    "attention_with_weights",
    "concatenate",
    "constant",
    "gated",
    "join",
    "latent_attention",
    "layer_norm",
    "linear",
    "linear_cross_entropy",
    "mixed_experts",
    "rms_norm",
    "rotate",
    "rotate_leading",
    "route",
    "routed_experts",
    "scale",
    "sparse_latent_attention",
    "store",
    "swiglu",
    "top_keys",
    "use_backend",
]
