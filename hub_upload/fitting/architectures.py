"""The architectures that convert: where each keeps its MoE tensors, and what none of them may have."""

from typing import NamedTuple

from transformers import PreTrainedConfig


class MoeNames(NamedTuple):
    """Tensor names within a layer. With `{}` there is one for each expert, and without it one for the whole stack."""

    router: str
    gate_up: tuple[str, ...]
    down: str


_QWEN = MoeNames("mlp.gate", ("mlp.experts.{}.gate_proj", "mlp.experts.{}.up_proj"), "mlp.experts.{}.down_proj")
_MIXTRAL = MoeNames(
    "block_sparse_moe.gate",
    ("block_sparse_moe.experts.{}.w1", "block_sparse_moe.experts.{}.w3"),
    "block_sparse_moe.experts.{}.w2",
)
_GRANITE = MoeNames(
    "block_sparse_moe.router.layer", ("block_sparse_moe.input_linear",), "block_sparse_moe.output_linear"
)


class Architecture(NamedTuple):
    moe: MoeNames | None = None
    expert_width: str = "intermediate_size"  # the config's field
    biased: tuple[str, ...] = ()  # the projections that have a bias even without `attention_bias`
    normed: tuple[str, ...] = ()  # those that an RMSNorm follows
    scaled: bool = False  # whether the config has Granite's four multipliers


ARCHITECTURES = {
    "llama": Architecture(),
    "mistral": Architecture(),
    "qwen2": Architecture(biased=("q", "k", "v")),
    "qwen3": Architecture(normed=("q", "k")),
    "granite": Architecture(scaled=True),
    "granitemoe": Architecture(_GRANITE, scaled=True),
    "mixtral": Architecture(_MIXTRAL),
    "qwen3_moe": Architecture(_QWEN, "moe_intermediate_size", normed=("q", "k")),
    "olmoe": Architecture(_QWEN, normed=("q", "k")),
}
_FIXED_ROPE_TYPES = ("default", "linear", "llama3", "yarn")


class Scales(NamedTuple):
    embedding: float
    scores: float
    residual: float  # of what attention and the MLP add
    logits: float


def head_width(config: PreTrainedConfig) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def scales_of(config: PreTrainedConfig) -> Scales:
    if not ARCHITECTURES[config.model_type].scaled:
        return Scales(1.0, head_width(config) ** -0.5, 1.0, 1.0)
    multipliers = config.embedding_multiplier, config.attention_multiplier, config.residual_multiplier
    return Scales(*multipliers, 1 / config.logits_scaling)


def dense_layers(config: PreTrainedConfig) -> list[int]:
    layers = range(config.num_hidden_layers)
    if ARCHITECTURES[config.model_type].moe is None:
        return list(layers)
    listed, step = getattr(config, "mlp_only_layers", None) or (), getattr(config, "decoder_sparse_step", 1)
    return [index for index in layers if index in listed or (index + 1) % step]


def obstacle(config: PreTrainedConfig, context: int) -> str | None:
    """Why no conversion can follow this model over `context` tokens, if none can."""
    if config.model_type not in ARCHITECTURES:
        return f"its model_type is {config.model_type}, and only {', '.join(ARCHITECTURES)} have the needed layout"
    window, rope, dense = getattr(config, "sliding_window", None), config.rope_parameters, dense_layers(config)
    reasons = {
        "its weights are quantised (quantization_config)": getattr(config, "quantization_config", None),
        f"its hidden_act is {config.hidden_act}, and experts use silu": config.hidden_act != "silu",
        "it has attention_bias, and MLA's query has no bias": getattr(config, "attention_bias", False),
        "it has mlp_bias, and experts have no bias": getattr(config, "mlp_bias", False),
        "it has clip_qkv, and MLA clips nothing": getattr(config, "clip_qkv", None),
        f"it has a sliding_window of {window}, and MLA attends to every earlier token": window and window < context,
        f"its {rope['rope_type']} RoPE changes its frequencies with the length": (
            rope["rope_type"] not in _FIXED_ROPE_TYPES
        ),
        "its RoPE turns only part of each head (partial_rotary_factor)": rope.get("partial_rotary_factor", 1) != 1,
        "it has a dense layer after an MoE layer, and V3's dense layers come first": dense != list(range(len(dense))),
    }
    return next((reason for reason, applies in reasons.items() if applies), None)


def part_to_fit(config: PreTrainedConfig) -> str | None:
    """What only a fit can carry over."""
    architecture = ARCHITECTURES[config.model_type]
    parts = {
        "attention biases": architecture.biased,
        "query and key norms": architecture.normed,
        "softmax gates": architecture.moe,
    }
    return " and ".join(part for part, is_there in parts.items() if is_there) or None
