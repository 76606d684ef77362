"""Rewrites a Llama-style dense model as an MLA and MoE model with the same function, and adds a new MTP module.

- Keys: all key heads, side by side, are the shared rotary key. A query head is zero outside its own group's slice.
- Values: all value heads are the latent, and `kv_b_proj` selects from it. Spare channels hold constants so large that
  the latent's RMSNorm divides by a fixed power of two, which the norm's weight undoes.
- MLP: as in `upcycling`.

No source weight is rounded, except where Granite's multipliers go into it.
"""

import math
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PreTrainedConfig, PreTrainedModel
from transformers.utils import has_file
from transformers.utils.logging import tqdm

from mla_moe.configuration import MlaMoeConfig
from mla_moe.hub_upload.fitting.architectures import head_width, obstacle, part_to_fit, scales_of
from mla_moe.hub_upload.upcycling import (
    DEFAULT_EXPERTS,
    DEFAULT_TOP_K,
    check_experts_fit,
    kept_fields,
    moe_weights,
    upcycled_fields,
)
from mla_moe.modeling.checkpoint.reader import CheckpointReader, missing_tensors_error
from mla_moe.modeling.heads import MlaMoeForCausalLM

_SPARE_CHANNELS = 16
# The constants' length: at least this many times the longest possible values, and at least this much.
_MARGIN, _MIN_LENGTH = 64, 2**14


def convert_dense(source: str, folder: Path, experts: int = DEFAULT_EXPERTS, top_k: int = DEFAULT_TOP_K) -> None:
    """Write the converted model, with the source's tokenizer, to `folder`."""
    source_config = AutoConfig.from_pretrained(source, trust_remote_code=False)
    _refuse_inexact(source, source_config)
    mlp_fields = upcycled_fields(source_config, experts, top_k)
    check_experts_fit(source_config, experts, source_config.num_hidden_layers)
    CheckpointReader(str(shard) for shard in Path(source).glob("model*.safetensors"))  # names a damaged shard
    dense, report = AutoModelForCausalLM.from_pretrained(source, output_loading_info=True)
    if report["missing_keys"]:
        raise missing_tensors_error(source, report["missing_keys"])

    _fold_scales(dense)
    config = _config(dense, mlp_fields)
    with torch.device("meta"):
        model = MlaMoeForCausalLM(config).to(dense.dtype)
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        layers = tqdm(model.model.layers, desc="Converting", unit="layer")
        for layer, dense_layer in zip(layers, dense.model.layers, strict=True):
            layer.load_state_dict(_layer_weights(dense_layer, config, layer.is_moe), assign=True)
        model.model.embed_tokens.weight = dense.model.embed_tokens.weight
        model.model.norm.weight = dense.model.norm.weight
        model.lm_head.weight = dense.lm_head.weight
        model.model.add_mtp_module()
    model.generation_config = dense.generation_config
    model.save_pretrained(folder)
    if has_file(source, "tokenizer_config.json") or has_file(source, "tokenizer.json"):
        AutoTokenizer.from_pretrained(source, trust_remote_code=False).save_pretrained(folder)


def _refuse_inexact(source: str, config: PreTrainedConfig) -> None:
    if reason := obstacle(config, getattr(config, "max_position_embeddings", 0)):
        raise ValueError(f"{source} cannot be converted exactly: {reason}.")
    if part := part_to_fit(config):
        raise ValueError(f"{source} cannot be converted exactly: its {part} can only be fitted. Pass --data.")


@torch.no_grad()
def _fold_scales(dense: PreTrainedModel) -> None:
    """All but that of the scores, which RoPE takes."""
    scales, trunk = scales_of(dense.config), dense.model
    if scales.embedding != 1:
        trunk.embed_tokens.weight = nn.Parameter(trunk.embed_tokens.weight * scales.embedding)
    trunk.norm.weight.mul_(scales.logits)
    if scales.residual != 1:
        for layer in trunk.layers:
            layer.self_attn.o_proj.weight.mul_(scales.residual)
            layer.mlp.down_proj.weight.mul_(scales.residual)


def _config(dense: PreTrainedModel, mlp_fields: dict[str, Any]) -> MlaMoeConfig:
    source = dense.config
    shared_width = source.num_key_value_heads * head_width(source)
    return MlaMoeConfig(
        **kept_fields(source) | mlp_fields,
        tie_word_embeddings=dense.lm_head.weight is dense.model.embed_tokens.weight,
        kv_lora_rank=math.ceil(shared_width / _SPARE_CHANNELS + 1) * _SPARE_CHANNELS,
        qk_nope_head_dim=0,
        qk_rope_head_dim=shared_width,
        v_head_dim=head_width(source),
        attention_bias=True,
        rope_parameters=_repeated_rope(dense),
    )


def _repeated_rope(dense: PreTrainedModel) -> dict[str, Any]:
    """`longrope` has a factor per frequency, so it can repeat the source's frequencies once per key head."""
    config, rotary = dense.config, dense.model.rotary_emb
    theta, wanted = config.rope_parameters["rope_theta"], rotary.inv_freq.double().repeat(config.num_key_value_heads)
    factors = (theta ** -(torch.arange(len(wanted), dtype=torch.float64) / len(wanted)) / wanted).tolist()
    own_scale = scales_of(config).scores / head_width(config) ** -0.5
    return {
        "rope_type": "longrope",
        "rope_theta": theta,
        "short_factor": factors,
        "long_factor": factors,
        "factor": 1.0,
        "original_max_position_embeddings": config.max_position_embeddings,
        # Scores gain its square, which cancels the smaller softmax scale of the wider heads.
        "attention_factor": rotary.attention_scaling * config.num_key_value_heads**0.25 * own_scale**0.5,
    }


def _layer_weights(layer: Any, config: MlaMoeConfig, is_moe: bool) -> dict[str, Tensor]:
    mlp = layer.mlp
    parts = {
        "self_attn": _attention_weights(layer.self_attn, layer.input_layernorm.weight, config),
        "mlp": moe_weights(config, mlp.gate_proj.weight, mlp.up_proj.weight, mlp.down_proj.weight)
        if is_moe
        else mlp.state_dict(),
        "input_layernorm": layer.input_layernorm.state_dict(),
        "post_attention_layernorm": layer.post_attention_layernorm.state_dict(),
    }
    return {f"{part}.{name}": weight for part, weights in parts.items() for name, weight in weights.items()}


def _attention_weights(attention: Any, input_gain: Tensor, config: MlaMoeConfig) -> dict[str, Tensor]:
    heads, width, rank, hidden = config.num_attention_heads, config.v_head_dim, config.kv_lora_rank, config.hidden_size
    values = attention.v_proj.weight
    groups, spare = len(values) // width, rank - len(values)
    head = torch.arange(heads)
    group = head // (heads // groups)

    def interleaved(projection: nn.Linear) -> Tensor:  # [heads, width, hidden]; Llama pairs i with i + width / 2
        return projection.weight.view(-1, 2, width // 2, hidden).transpose(1, 2).flatten(1, 2)

    queries = values.new_zeros(heads, groups, width, hidden)
    queries[head, group] = interleaved(attention.q_proj)
    keys = interleaved(attention.k_proj).flatten(0, 1)
    selection = torch.eye(len(values), rank, dtype=values.dtype).view(groups, width, rank)[group]

    rms = _latent_rms(values.float() * input_gain.float(), rank)
    constants = torch.tensor(_roots_of_squares(rank, spare), dtype=values.dtype) * rms
    if not constants.isfinite().all():
        raise ValueError(f"The source cannot be converted exactly: its values are too large for {values.dtype}.")
    return {
        "q_proj.weight": queries.flatten(0, 2),
        "kv_a_proj_with_mqa.weight": torch.cat([values, values.new_zeros(spare, hidden), keys]),
        "kv_a_proj_with_mqa.bias": torch.cat([values.new_zeros(len(values)), constants, values.new_zeros(len(keys))]),
        # Zero on the constants: otherwise the smallest step in `kv_b_proj` would let them swamp the values.
        "kv_a_layernorm.weight": torch.cat([values.new_full((len(values),), rms), values.new_zeros(spare)]),
        "kv_b_proj.weight": selection.flatten(0, 1),
        "o_proj.weight": attention.o_proj.weight,
        "o_proj.bias": values.new_zeros(hidden),
    }


def _latent_rms(value_map: Tensor, rank: int) -> float:
    """A power of two that the values barely change, whatever normed input they come from."""
    longest_values = torch.linalg.matrix_norm(value_map, ord=2).item() * math.sqrt(value_map.shape[1])
    return 2.0 ** math.ceil(math.log2(max(_MIN_LENGTH, _MARGIN * longest_values) / math.sqrt(rank)))


def _roots_of_squares(total: int, count: int) -> list[int]:
    """`count` small integers, exact in 16-bit floats, whose squares sum to `total`."""
    roots = []
    for _ in range(count):
        roots.append(math.isqrt(total))
        total -= roots[-1] ** 2
    return roots
