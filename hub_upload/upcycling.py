"""What the exact and the fitted conversion share: the config's plain fields, and a dense MLP as an MoE.

One slice of the MLP's width is copied into every routed expert, and the rest is the shared experts. The gates sum to
one, so any routing gives the same function until training parts the copies.
"""

import math
from typing import Any

import psutil
import torch
from torch import Tensor
from transformers import PreTrainedConfig

from mla_moe.configuration import MlaMoeConfig

DEFAULT_EXPERTS, DEFAULT_TOP_K = 8, 2
_ROUTED_SHARE_OF_MLP = 1 / 12
_KEPT = (
    "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads max_position_embeddings "
    "rms_norm_eps attention_dropout bos_token_id eos_token_id pad_token_id"
)


def kept_fields(source: PreTrainedConfig) -> dict[str, Any]:
    return {name: getattr(source, name) for name in _KEPT.split()} | {
        "num_key_value_heads": source.num_attention_heads,
        "q_lora_rank": None,
        "n_group": 1,
        "topk_group": 1,
        "num_nextn_predict_layers": 0,
        # The routers need balancing, and a new MTP module's early errors must stay out of the trunk.
        "bias_update_speed": 0.001,
        "detach_mtp": True,
    }


def upcycled_fields(source: PreTrainedConfig, experts: int, top_k: int) -> dict[str, Any]:
    if top_k > experts:
        raise ValueError(f"--top-k ({top_k}) must not exceed --experts ({experts}).")
    width = _expert_width(source.intermediate_size)
    return {
        "first_k_dense_replace": min(1, source.num_hidden_layers - 1),
        "moe_intermediate_size": width,
        "n_shared_experts": source.intermediate_size // width - 1,
        "n_routed_experts": experts,
        "num_experts_per_tok": top_k,
        "norm_topk_prob": True,
        "routed_scaling_factor": 1.0,
    }


def check_experts_fit(source: PreTrainedConfig, experts: int, layers: int) -> None:
    """`layers` is how many are in memory at once."""
    numbers = layers * 3 * source.hidden_size * _expert_width(source.intermediate_size)
    if experts > (most := psutil.virtual_memory().total // (numbers * (source.dtype or torch.bfloat16).itemsize)):
        raise ValueError(f"--experts is {experts:,}, and {most:,} in each layer would fill this machine's memory.")


def _expert_width(mlp_width: int) -> int:
    divisors = [width for width in range(1, max(1, mlp_width // 2) + 1) if mlp_width % width == 0]
    # GPU kernels need a multiple of 8.
    return min(divisors, key=lambda width: (width % 8 > 0, abs(math.log(width / mlp_width / _ROUTED_SHARE_OF_MLP))))


def moe_weights(config: MlaMoeConfig, gate: Tensor, up: Tensor, down: Tensor) -> dict[str, Tensor]:
    experts, width = config.n_routed_experts, config.moe_intermediate_size
    return {
        "shared_experts.gate_proj.weight": gate[width:].clone(),
        "shared_experts.up_proj.weight": up[width:].clone(),
        "shared_experts.down_proj.weight": down[:, width:].contiguous(),
        "experts.gate_up_proj": torch.cat([gate[:width], up[:width]]).repeat(experts, 1, 1),
        "experts.down_proj": down[:, :width].repeat(experts, 1, 1),
        "gate.weight": gate.new_empty(experts, config.hidden_size).normal_(std=config.initializer_range),
        "gate.e_score_correction_bias": torch.zeros(experts),
    }
