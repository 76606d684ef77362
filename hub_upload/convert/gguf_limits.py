"""The models that llama.cpp's `deepseek2` would fail on or compute differently. We write none of them."""

import math

import torch

from mla_moe.configuration import MlaMoeConfig
from mla_moe.configuration.config import Extras
from mla_moe.modeling.attention import LATENT_NORM_EPS
from mla_moe.modeling.rope import RotaryEmbedding

_LARGEST_EPS = 1e-5  # as in the releases. Up to this, the difference is smaller than bf16's rounding
_MOST_EXPERTS = 1024


def check_expressible(name: str, config: MlaMoeConfig) -> None:
    rule, rope = config.routing_rule(), config.rope_parameters
    layers = config.num_hidden_layers + config.num_nextn_predict_layers
    limits_groups = rule["kept_groups"] < rule["groups"] < config.n_routed_experts
    extras = [name for name, value in config.extras()._asdict().items() if value != getattr(Extras(), name)]
    differences = {
        f"gets no {' or '.join(extras)} from the deepseek2 files that we write": extras,
        "has no attention biases": config.attention_bias,
        "needs a qk_nope_head_dim of at least 1": not config.qk_nope_head_dim,
        "needs a shared expert": not config.n_shared_experts and config.first_k_dense_replace < layers,
        f"takes at most {_MOST_EXPERTS} routed experts": config.n_routed_experts > _MOST_EXPERTS,
        "scores a group by its two best experts, and group_limited_greedy by its best": (
            limits_groups and rule["group_top"] != 2
        ),
        f"gives the latent norms rms_norm_eps, {config.rms_norm_eps}, where this model has {LATENT_NORM_EPS}": (
            config.rms_norm_eps > _LARGEST_EPS
        ),
        "takes a model of this size to have no q_lora_rank": config.q_lora_rank and _is_taken_for_lite(config),
        f"scales this architecture's RoPE by YaRN alone, not by {rope['rope_type']}": (
            rope["rope_type"] not in ("default", "yarn")
        ),
    }
    if rope["rope_type"] == "yarn":
        gain = RotaryEmbedding(config)(torch.zeros(1, 1)).max().item()
        differences |= {
            "needs YaRN's mscale and mscale_all_dim, equal, and no other attention_factor": (
                not math.isclose(gain, 1, rel_tol=1e-6) or not rope.get("mscale_all_dim")
            ),
            "needs YaRN's factor, of at least 1": (rope.get("factor") or 0) < 1,
            "takes YaRN's beta_fast as 32 and beta_slow as 1, whatever a file says": (
                (rope.get("beta_fast") or 32, rope.get("beta_slow") or 1) != (32, 1)
            ),
            "truncates YaRN's range": not rope.get("truncate", True),
        }
    if reasons := [reason for reason, applies in differences.items() if applies]:
        raise ValueError(f"{name} cannot be written as GGUF: llama.cpp {'; it '.join(reasons)}.")


def _is_taken_for_lite(config: MlaMoeConfig) -> bool:
    """llama.cpp knows V2-Lite, GigaChat3 and Kanana by their sizes, and then reads no query rank."""
    return config.num_hidden_layers in (26, 27) or (config.num_hidden_layers, config.vocab_size) == (48, 128256)
