"""The other model types that the one model serves, and how each differs from `deepseek_v3`."""

from typing import Any, ClassVar

from huggingface_hub.dataclasses import strict
from transformers import Mistral4Config, PreTrainedConfig, logging

from mla_moe.configuration.config import Extras, MlaMoeConfig
from mla_moe.configuration.relative import DenseConfig, ListedMlpsConfig, RelativeConfig, SparseConfig

logger = logging.get_logger(__name__)


@strict
class MlaMoeKimiK2Config(MlaMoeConfig):
    """Another name for `deepseek_v3`. Stock transformers does not know it, so an instance takes the known one."""

    model_type = "kimi_k2"

    num_mtp_layers: int = 0

    def __post_init__(self, **kwargs: Any) -> None:
        super().__post_init__(**kwargs)
        self.model_type = MlaMoeConfig.model_type


@strict
class MlaMoeDeepseekV2Config(MlaMoeConfig):
    """Softmax scores and no routing bias. A group's score is its best expert's, and `greedy` knows no groups."""

    model_type = "deepseek_v2"
    attribute_map: ClassVar = MlaMoeConfig.attribute_map | {"num_experts": "n_routed_experts"}
    stock_prefix: ClassVar[str] = "DeepseekV2"
    implemented: ClassVar[dict[str, tuple[Any, ...]]] = MlaMoeConfig.implemented | {
        "scoring_func": ("softmax",),
        "topk_method": ("greedy", "group_limited_greedy"),
        "rope_interleave": (True,),
        "bias_update_speed": (0,),
    }

    vocab_size: int = 102400
    hidden_size: int = 4096
    intermediate_size: int = 11008
    moe_intermediate_size: int = 1407
    num_hidden_layers: int = 32
    num_attention_heads: int = 32
    num_key_value_heads: int | None = None
    first_k_dense_replace: int | None = 0
    n_shared_experts: int = 2
    n_routed_experts: int = 64
    num_experts_per_tok: int | None = 6  # the releases' value, since the stock class has none
    n_group: int | None = None
    topk_group: int | None = None
    routed_scaling_factor: float = 1.0
    norm_topk_prob: bool | None = False
    max_position_embeddings: int = 2048
    bos_token_id: int | None = 1
    eos_token_id: int | list[int] | None = 2
    num_mtp_layers: int = 0

    def __post_init__(self, **kwargs: Any) -> None:
        self.n_group, self.topk_group = (1 if count is None else count for count in (self.n_group, self.topk_group))
        if self.norm_topk_prob:
            logger.warning_once("As in transformers, a deepseek_v2 model ignores norm_topk_prob.")
        super().__post_init__(**{"topk_method": "greedy", **kwargs})

    def routing_rule(self) -> dict[str, Any]:
        groups = {"groups": 1, "kept_groups": 1} if self.topk_method == "greedy" else {}
        return super().routing_rule() | {"softmax": True, "normalize": False, "group_top": 1, **groups}


@strict
class MlaMoeGlm4MoeLiteConfig(ListedMlpsConfig):
    """V3's model."""

    model_type = "glm4_moe_lite"
    stock_prefix: ClassVar[str] = "Glm4MoeLite"

    vocab_size: int = 154880
    hidden_size: int = 2048
    intermediate_size: int = 10240
    moe_intermediate_size: int = 1536
    num_hidden_layers: int = 47
    num_attention_heads: int = 20
    num_key_value_heads: int | None = 20
    first_k_dense_replace: int | None = 1
    n_routed_experts: int = 64
    num_experts_per_tok: int | None = 4
    n_group: int | None = 1
    topk_group: int | None = 1
    routed_scaling_factor: float = 1.8
    q_lora_rank: int | None = 768
    qk_nope_head_dim: int = 192
    v_head_dim: int | None = 256
    max_position_embeddings: int = 202752
    rms_norm_eps: float = 1e-5
    num_mtp_layers: int = 0


class MlaMoeSarvamMlaConfig(RelativeConfig):
    """V3's model, which is also its stock model."""

    model_type = "sarvam_mla"
    attribute_map: ClassVar = MlaMoeConfig.attribute_map | {
        "num_experts": "n_routed_experts",
        "num_shared_experts": "n_shared_experts",
    }


class MlaMoeYoutuConfig(DenseConfig):
    model_type, stock_prefix = "youtu", "Youtu"


class MlaMoeMiniCPM3Config(DenseConfig):
    model_type, stock_prefix = "minicpm3", "MiniCPM3"
    fixed: ClassVar = {"rope_interleave": False}

    @property
    def logits_scaling(self) -> float:  # TRL's fused head divides by it
        return self.hidden_size / self.dim_model_base

    def extras(self) -> Extras:
        return Extras(self.scale_emb, self.scale_depth / self.num_hidden_layers**0.5, 1 / self.logits_scaling)


class MlaMoeAXK1Config(ListedMlpsConfig, RelativeConfig):
    model_type, stock_prefix = "axk1", "AXK1"
    implemented: ClassVar = MlaMoeConfig.implemented | {"topk_method": ("noaux_tc", "none")}
    optional_tensors = ("e_score_correction_bias",)  # the release routes without it, which is a bias of zero

    def extras(self) -> Extras:
        return Extras(post_mlp_layernorm=True)


class MlaMoeMistral4Config(RelativeConfig):
    """Softmax scores and no routing bias, as in V2, but with V3's groups and normalised gates."""

    model_type, stock_prefix, stacks_experts = "mistral4", "Mistral4", True
    base_model_tp_plan: ClassVar = Mistral4Config.base_model_tp_plan  # for its wrapper, which builds our model
    ignore_keys_at_rope_validation: ClassVar = {"llama_4_scaling_beta", "max_position_embeddings"}
    implemented: ClassVar = MlaMoeConfig.implemented | {
        "scoring_func": ("softmax",),
        "topk_method": (None,),
        "bias_update_speed": (0,),
    }

    def routing_rule(self) -> dict[str, Any]:
        return super().routing_rule() | {"softmax": True}

    def extras(self) -> Extras:
        beta, length = map(self.rope_parameters.get, ("llama_4_scaling_beta", "original_max_position_embeddings"))
        return Extras(query_scaling=(beta, length) if beta else None)

    def to_diff_dict(self) -> dict[str, Any]:
        return PreTrainedConfig.to_diff_dict(self)  # its readers know only `rope_parameters`


class MlaMoeDeepseekV32Config(SparseConfig):
    model_type, stock_prefix = "deepseek_v32", "DeepseekV32"


class MlaMoeGlmMoeDsaConfig(SparseConfig):
    model_type, stock_prefix, interleaves_indexer = "glm_moe_dsa", "GlmMoeDsa", True

    def shared_layers(self) -> frozenset[int]:
        kinds = self.indexer_types[: self.num_hidden_layers]
        if len(kinds) < self.num_hidden_layers or kinds[0] == "shared":
            raise ValueError(f"indexer_types must list every layer, and start with a full one, not {kinds}.")
        return frozenset(index for index, kind in enumerate(kinds) if kind == "shared")


FAMILY = (
    *(MlaMoeConfig, MlaMoeKimiK2Config, MlaMoeDeepseekV2Config, MlaMoeGlm4MoeLiteConfig),
    *(MlaMoeSarvamMlaConfig, MlaMoeYoutuConfig, MlaMoeMiniCPM3Config, MlaMoeAXK1Config, MlaMoeMistral4Config),
    *(MlaMoeDeepseekV32Config, MlaMoeGlmMoeDsaConfig),
)
