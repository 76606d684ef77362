"""The released `deepseek_v3` fields, the four settings of the training objective, and what makes them impossible."""

from typing import Any, ClassVar, Self

from huggingface_hub.dataclasses import strict
from transformers import PreTrainedConfig
from transformers.models.deepseek_v3.configuration_deepseek_v3 import DeepseekV3Config

STOCK_PREFIX = "DeepseekV3"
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

# Released configs carry these. Any other value describes a model that we would compute wrongly.
_ONLY_VALUES = {"hidden_act": "silu", "scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1}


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

    mtp_loss_weight: float | int = 0.3
    balance_loss_weight: float | int = 0.0001
    bias_update_speed: float | int = 0.0
    detach_mtp: bool = False

    def __post_init__(self, **kwargs: Any) -> None:
        super().__post_init__(**kwargs)
        self.check()

    @classmethod
    def of(cls, config: PreTrainedConfig) -> Self:
        """`config` as this class: scripts that name the stock classes build a stock config."""
        if isinstance(config, cls):
            return config
        return cls(**config.to_dict())

    def check(self) -> None:
        """Raise a `ValueError` that names the field, if no model can have this config."""
        for name, minimum in _MINIMUMS.items():
            value = getattr(self, name)
            if value is None or not value >= minimum:
                raise ValueError(f"{name} must be at least {minimum}, not {value}.")
        for name, only in _ONLY_VALUES.items():
            if (value := getattr(self, name, only)) != only:
                raise ValueError(f"{name} must be {only!r}: {value!r} is not implemented.")
        if self.q_lora_rank is not None and self.q_lora_rank < 1:
            raise ValueError(f"q_lora_rank must be positive, or None for a full-rank query, not {self.q_lora_rank}.")
        if self.qk_rope_head_dim % 2:
            raise ValueError(f"qk_rope_head_dim must be even, since RoPE turns pairs, not {self.qk_rope_head_dim}.")
        if self.n_routed_experts % self.n_group:
            raise ValueError(f"n_group ({self.n_group}) must divide n_routed_experts ({self.n_routed_experts}).")
        if self.topk_group > self.n_group:
            raise ValueError(f"topk_group ({self.topk_group}) must not exceed n_group ({self.n_group}).")
        reachable = self.n_routed_experts // self.n_group * self.topk_group
        if self.num_experts_per_tok > reachable:
            raise ValueError(
                f"num_experts_per_tok ({self.num_experts_per_tok}) exceeds the {reachable} experts in the kept groups "
                f"(n_routed_experts={self.n_routed_experts}, n_group={self.n_group}, topk_group={self.topk_group})."
            )

    def to_dict(self) -> dict[str, Any]:
        """The fields as stock transformers reads them: with its class names, and no pointer to remote code."""
        fields: dict[str, Any] = super().to_dict()
        fields.pop("auto_map", None)
        if fields.get("architectures"):
            fields["architectures"] = [name.replace(OUR_PREFIX, STOCK_PREFIX) for name in fields["architectures"]]
        return fields
