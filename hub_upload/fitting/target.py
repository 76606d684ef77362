"""The DeepSeek-V3 checkpoint that a source becomes: its config, and its tensors under the released names."""

from collections.abc import Iterator

import torch
from torch import Tensor

from mla_moe.configuration import MlaMoeConfig
from mla_moe.hub_upload.fitting.architectures import dense_layers, head_width
from mla_moe.hub_upload.fitting.routers import gate_scale, normalizes_gates
from mla_moe.hub_upload.fitting.teacher import DOWN, GATE_UP, ROUTER, Teacher, Weights
from mla_moe.hub_upload.upcycling import DEFAULT_EXPERTS, kept_fields, moe_weights, upcycled_fields
from mla_moe.modeling.checkpoint.layout import released_views

_RELEASED_RANK, _RELEASED_ROPE = 512, 64
_LEAST_TURN = 4.0  # radians over the context. A slower pair is left to the latent
_BIAS = "mlp.gate.e_score_correction_bias"


def source_cache_width(teacher: Teacher) -> int:
    return 2 * teacher.config.num_key_value_heads * head_width(teacher.config)


def _cache_widths(source_width: int) -> tuple[int, int]:
    if source_width > _RELEASED_RANK + _RELEASED_ROPE:
        return _RELEASED_RANK, _RELEASED_ROPE
    rope = min(_RELEASED_ROPE, max(2, source_width // 8 * 2))
    return max(2, source_width // 2 - rope), rope


def _rope_theta(frequencies: Tensor, context: int) -> float:
    """The base that spreads our pairs over those of the source's frequencies that turn within the context."""
    count = min(len(frequencies), max(2, int((frequencies * context >= _LEAST_TURN).sum())))
    return float(max(2, round(float(frequencies[count - 1]) ** (-count / max(1, count - 1)))))


def target_config(teacher: Teacher, context: int, rank: int | None, experts: int | None, top_k: int) -> MlaMoeConfig:
    source, width = teacher.config, head_width(teacher.config)
    default_rank, rope = _cache_widths(source_cache_width(teacher))
    if teacher.architecture.moe is None:
        # Without `experts` these describe only an MTP module that is added later.
        mlp = upcycled_fields(source, experts or DEFAULT_EXPERTS, top_k)
        mlp |= {} if experts else {"first_k_dense_replace": source.num_hidden_layers}
    else:
        mlp = {
            "first_k_dense_replace": len(dense_layers(source)),
            "moe_intermediate_size": getattr(source, teacher.architecture.expert_width),
            "n_shared_experts": 1,
            "n_routed_experts": source.num_local_experts,
            "num_experts_per_tok": source.num_experts_per_tok,
            "norm_topk_prob": normalizes_gates(source),
            "routed_scaling_factor": teacher.scales.residual * gate_scale(source),
        }
    return MlaMoeConfig(
        **kept_fields(source) | mlp | {"max_position_embeddings": context},
        architectures=["DeepseekV3ForCausalLM"],
        dtype=teacher.tensor("norm.weight").dtype,
        tie_word_embeddings=False,  # vLLM never ties them
        kv_lora_rank=rank or default_rank,
        qk_nope_head_dim=width,
        qk_rope_head_dim=rope,
        v_head_dim=width,
        rope_parameters={"rope_type": "default", "rope_theta": _rope_theta(teacher.frequencies, context)},
    )


def outer_tensors(teacher: Teacher) -> Iterator[tuple[str, Tensor]]:
    yield "model.embed_tokens.weight", teacher.tensor("embed_tokens.weight") * teacher.scales.embedding
    yield "model.norm.weight", teacher.tensor("norm.weight") * teacher.scales.logits
    yield "lm_head.weight", teacher.tensor(teacher.head_name)


def layer_tensors(teacher: Teacher, index: int, fitted: Weights, config: MlaMoeConfig) -> Iterator[tuple[str, Tensor]]:
    layer = teacher.layer(index)
    weights = {name: weight for name, weight in layer.weights.items() if not name.startswith("self_attn.")} | fitted
    if layer.is_moe:
        weights[_BIAS] = torch.zeros(config.n_routed_experts)
    else:
        weights["mlp.down_proj.weight"] = weights["mlp.down_proj.weight"] * teacher.scales.residual
        if index >= config.first_k_dense_replace:
            mlp = (weights.pop(f"mlp.{name}_proj.weight") for name in ("gate", "up", "down"))
            weights |= {f"mlp.{name}": weight for name, weight in moe_weights(config, *mlp).items()}
    for name, weight in weights.items():
        # Rounded, a shifted router would no longer choose as the source does.
        weight = weight.to("cpu", torch.float32 if name in (ROUTER, _BIAS) else config.dtype)
        if name in (GATE_UP, DOWN):
            views = released_views(name.removeprefix("mlp.experts."), weight)
            yield from ((f"model.layers.{index}.mlp.experts.{part}", view) for part, view in views)
        else:
            yield f"model.layers.{index}.{name}", weight
