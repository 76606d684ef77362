"""The released `deepseek_v3` fields, the four settings of the training objective, and what makes them impossible."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from huggingface_hub.dataclasses import strict
from transformers import PreTrainedConfig
from transformers.models.deepseek_v3.configuration_deepseek_v3 import DeepseekV3Config

from mla_moe.configuration.ownership import CHECKPOINT_NAME
from mla_moe.configuration.quantization import check_quantization, settings_of
from mla_moe.configuration.settings import encode_settings

OUR_PREFIX = "MlaMoe"

_MINIMUMS = {
    "vocab_size": 1,
    "hidden_size": 1,
    "intermediate_size": 1,
    "moe_intermediate_size": 1,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "kv_lora_rank": 1,
    "qk_nope_head_dim": 0,
    "qk_rope_head_dim": 2,
    "v_head_dim": 1,
    "first_k_dense_replace": 0,
    "n_routed_experts": 1,
    "n_shared_experts": 0,
    "num_experts_per_tok": 1,
    "n_group": 1,
    "topk_group": 1,
    "num_nextn_predict_layers": 0,
    "mtp_loss_weight": 0,
    "balance_loss_weight": 0,
    "bias_update_speed": 0,
}


class UnimplementedError(ValueError):
    """The config describes a possible model, which we would compute wrongly."""

    def __init__(self, model_type: str, reason: str) -> None:
        super().__init__(model_type, reason)
        self.model_type, self.reason = model_type, reason

    def __str__(self) -> str:
        return self.reason


class Indexing(NamedTuple):
    """The indexer of sparse attention."""

    heads: int
    width: int
    top_k: int
    interleaved: bool  # its RoPE's pairs
    shared_layers: frozenset[int]  # these have none, and take an earlier layer's choice


class Extras(NamedTuple):
    """What a model has beyond V3's. The defaults add nothing."""

    embedding_scale: float = 1.0
    residual_scale: float = 1.0  # of what attention and the MLP add
    logit_scale: float = 1.0
    post_mlp_layernorm: bool = False  # on an MoE's output
    # Llama 4's beta and length: a query is scaled by 1 + beta * log(1 + position // length).
    query_scaling: tuple[float, int] | None = None
    indexer: Indexing | None = None


def _with_subclasses(base: Any) -> Iterator[Any]:
    for subclass in base.__subclasses__():
        yield from _with_subclasses(subclass)
    yield base


@strict
class MlaMoeConfig(DeepseekV3Config):
    """A `DeepseekV3Config` that also describes the objective.

    Args:
        mtp_loss_weight: The paper's lambda. At 0, training does not run the MTP modules.
        balance_loss_weight: The paper's alpha, for the sequence-wise balance loss.
        bias_update_speed: The paper's gamma: how far a routing bias moves in one optimizer step.
        detach_mtp: Keep the MTP loss's gradient out of the trunk, the embedding and the head.
    """

    # The stock plans describe the stock modules.
    base_model_tp_plan: ClassVar[None] = None
    base_model_pp_plan: ClassVar[None] = None
    base_model_ep_plan: ClassVar[None] = None

    stock_prefix: ClassVar[str] = "DeepseekV3"
    stacks_experts: ClassVar[bool] = False  # in its files too, where V3's have a tensor for each
    optional_tensors: ClassVar[tuple[str, ...]] = ()  # the endings of names that files may lack
    # A config may carry these. Any other value describes a model that we would compute wrongly.
    implemented: ClassVar[dict[str, tuple[Any, ...]]] = {
        "hidden_act": ("silu",),
        "scoring_func": ("sigmoid",),
        "topk_method": ("noaux_tc",),
        "moe_layer_freq": (1,),
        "mlp_bias": (False,),
        "index_topk": (None,),
    }

    mtp_loss_weight: float | int = 0.3
    balance_loss_weight: float | int = 0.0001
    bias_update_speed: float | int = 0.0
    detach_mtp: bool = False

    def __post_init__(self, **kwargs: Any) -> None:
        kwargs.pop("model_type", None)  # the class says it
        super().__post_init__(**kwargs)
        self.check()

    @classmethod
    def of(cls, config: PreTrainedConfig) -> "MlaMoeConfig":
        """`config` as one of ours: scripts that name the stock classes build a stock config."""
        return config if isinstance(config, cls) else cls.from_dict(config.to_dict())

    @classmethod
    def class_for(cls, model_type: str) -> Any:
        """The member of the family. Where classes inherit their `model_type`, that is `cls` or else their base."""
        members = {member.model_type: member for member in (*_with_subclasses(MlaMoeConfig), cls)}
        if model_type not in members:
            raise ValueError(f"model_type must be one of {', '.join(sorted(members))}, not {model_type!r}.")
        return members[model_type]

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], **kwargs: Any) -> Any:
        """The fields' `model_type` picks the member of the family, since one model class loads them all."""
        member = cls.class_for(config_dict.get("model_type", cls.model_type))
        return super(MlaMoeConfig, member).from_dict(config_dict, **kwargs)

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: str | os.PathLike[str], **kwargs: Any) -> Any:
        """Without the stock method's warning that the folder's type is another than this class's."""
        fields, unused = cls.get_config_dict(pretrained_model_name_or_path, **kwargs)
        return cls.from_dict(fields, **unused)

    def cached_widths(self) -> dict[str, int]:
        """The tensors that attention caches for each token and layer."""
        widths = {"latent": self.kv_lora_rank, "rope_key": self.qk_rope_head_dim}
        return widths | ({"index_key": indexer.width} if (indexer := self.extras().indexer) else {})

    def extras(self) -> Extras:
        return Extras()

    def routing_rule(self) -> dict[str, Any]:
        """The fields of the routers' `RoutingRule`."""
        return {
            "top_k": self.num_experts_per_tok,
            "groups": self.n_group,
            "kept_groups": self.topk_group,
            "normalize": bool(self.norm_topk_prob),
            "scale": float(self.routed_scaling_factor),
            "softmax": False,
            "group_top": 2,
        }

    def minimums(self) -> dict[str, int]:
        return _MINIMUMS

    def check(self) -> None:
        """Raise a `ValueError` that names the field, if no model can have this config."""
        for name, minimum in self.minimums().items():
            value = getattr(self, name)
            if value is None or not value >= minimum:
                raise ValueError(f"{name} must be at least {minimum}, not {value}.")
        for name, values in self.implemented.items():
            if (value := getattr(self, name, values[0])) not in values:
                wanted = " or ".join(map(repr, values))
                reason = f"{name} must be {wanted} for {self.model_type}: {value!r} is not implemented."
                raise UnimplementedError(self.model_type, reason)
        check_quantization(settings_of(self))
        if self.q_lora_rank is not None and self.q_lora_rank < 1:
            raise ValueError(f"q_lora_rank must be positive, or None for a full-rank query, not {self.q_lora_rank}.")
        if self.qk_rope_head_dim % 2:
            raise ValueError(f"qk_rope_head_dim must be even, since RoPE turns pairs, not {self.qk_rope_head_dim}.")
        rule = self.routing_rule()
        if self.n_routed_experts % rule["groups"]:
            raise ValueError(f"n_group ({self.n_group}) must divide n_routed_experts ({self.n_routed_experts}).")
        if rule["kept_groups"] > rule["groups"]:
            raise ValueError(f"topk_group ({self.topk_group}) must not exceed n_group ({self.n_group}).")
        reachable = self.n_routed_experts // rule["groups"] * rule["kept_groups"]
        if self.num_experts_per_tok > reachable:
            raise ValueError(
                f"num_experts_per_tok ({self.num_experts_per_tok}) exceeds the {reachable} experts in the kept groups "
                f"(n_routed_experts={self.n_routed_experts}, n_group={self.n_group}, topk_group={self.topk_group})."
            )

    def to_dict(self) -> dict[str, Any]:
        """With the stock class names, no pointer to remote code, and every field that the released configs have."""
        fields: dict[str, Any] = super().to_dict() | {"model_type": self.model_type}
        fields.pop("auto_map", None)
        if fields.get("architectures"):
            fields["architectures"] = [name.replace(OUR_PREFIX, self.stock_prefix) for name in fields["architectures"]]
        # transformers takes these for granted. llama.cpp, vLLM and SGLang assume another router, or fail.
        implied = {name: self.implemented[name][0] for name in ("scoring_func", "topk_method", "moe_layer_freq")}
        implied |= {"ep_size": 1, "seq_aux": True, "aux_loss_alpha": self.balance_loss_weight}
        # Those engines obey these even where the model ignores them, so they must say what it computes.
        rule = self.routing_rule()
        computed = {
            "n_group": rule["groups"],
            "topk_group": rule["kept_groups"],
            "norm_topk_prob": rule["normalize"],
            "num_key_value_heads": self.num_attention_heads,
        }
        return implied | fields | computed

    def to_diff_dict(self) -> dict[str, Any]:
        """What `config.json` holds. Readers from before transformers 5 know only the released names for RoPE and dtype.

        `rope_parameters` is left out: beside `rope_scaling`, an edit to it would be ignored.
        """
        fields: dict[str, Any] = super().to_diff_dict()
        rope = fields.pop("rope_parameters")
        fields |= {name: rope.pop(name) for name in ("rope_theta", "partial_rotary_factor") if name in rope}
        fields["rope_scaling"] = None if rope["rope_type"] == "default" else rope | {"type": rope["rope_type"]}
        if "dtype" in fields:
            fields["torch_dtype"] = fields["dtype"]
        return fields

    def to_json_file(self, json_file_path: str | os.PathLike[str], use_diff: bool = True) -> None:
        """A trainer's checkpoint keeps `rope_parameters`.

        On resuming, the `Trainer` reads the file as a bare `PreTrainedConfig`, which fails on YaRN's released names.
        """
        file = Path(json_file_path)
        if use_diff and CHECKPOINT_NAME.fullmatch(file.parent.name):
            file.write_bytes(encode_settings(super().to_diff_dict()))
        else:
            super().to_json_file(file, use_diff)
