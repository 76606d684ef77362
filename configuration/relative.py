"""What the members of the family build on, so that each declares only how it differs from `deepseek_v3`."""

import importlib
from typing import Any, ClassVar

import transformers
from transformers import logging
from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES

from mla_moe.configuration.config import Extras, Indexing, MlaMoeConfig, UnimplementedError
from mla_moe.configuration.quantization import check_fp8_variant, settings_of

logger = logging.get_logger(__name__)

_NOT_SAVED = ("attn_implementation", "experts_implementation")
_EVERY_LAYER = 2**16  # so also an MTP module that is added later
_MOE_FIELDS = (
    "first_k_dense_replace moe_intermediate_size n_routed_experts n_shared_experts num_experts_per_tok n_group "
    "topk_group norm_topk_prob routed_scaling_factor scoring_func topk_method moe_layer_freq ep_size seq_aux "
    "aux_loss_alpha output_router_logits"
)


class RelativeConfig(MlaMoeConfig):
    """Its stock config class reads the fields first, so the defaults, older names and derived values are stock's.

    A variant that only the stock model implements is left to that: `from_dict` then gives the stock config.
    """

    fixed: ClassVar[dict[str, Any]] = {}  # V3's settings that the stock model has no choice in, whatever a file says

    def __init_subclass__(cls, **options: Any) -> None:
        cls.__init__ = RelativeConfig.__init__  # type: ignore[method-assign]  # or transformers would generate one
        super().__init_subclass__(**options)

    def __init__(self, **given: Any) -> None:
        fields = self._stock_class()(**given).to_dict() | {name: given[name] for name in _NOT_SAVED if name in given}
        super().__init__(**{"num_mtp_layers": 0, **fields, **self.fixed})

    @classmethod
    def _stock_class(cls) -> Any:
        return getattr(transformers, CONFIG_MAPPING_NAMES[cls.model_type])

    @classmethod
    def stock_model_class(cls, task: str) -> Any:
        """For a task such as `ForCausalLM`, if there is one. On the package itself, its name is ours."""
        module = "deepseek_v3" if cls.stock_prefix == MlaMoeConfig.stock_prefix else cls.model_type
        return getattr(importlib.import_module(f"transformers.models.{module}"), cls.stock_prefix + task, None)

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], **kwargs: Any) -> Any:
        try:
            return super().from_dict(config_dict, **kwargs)
        except UnimplementedError as error:
            logger.warning_once(f"mla-moe leaves this model to transformers: {error}")
            return cls._stock_class().from_dict(config_dict, **kwargs)

    def to_stock(self) -> Any:
        stock = self._stock_class().from_dict(self.to_dict())
        vars(stock).update({name: value for name, value in vars(self).items() if name.startswith("_")})  # not saved
        return stock

    def check(self) -> None:
        super().check()
        try:
            check_fp8_variant(settings_of(self))
        except ValueError as error:
            raise UnimplementedError(self.model_type, str(error)) from None


class DenseConfig(RelativeConfig):
    """A model without experts. To code that counts them, its MLP is one expert that every token takes."""

    def __post_init__(self, **kwargs: Any) -> None:
        self.first_k_dense_replace, self.moe_intermediate_size = _EVERY_LAYER, self.intermediate_size
        self.n_routed_experts = self.num_experts_per_tok = self.n_group = self.topk_group = 1
        self.n_shared_experts = 0
        super().__post_init__(**kwargs)

    def to_dict(self) -> dict[str, Any]:
        return {name: value for name, value in super().to_dict().items() if name not in _MOE_FIELDS.split()}


class ListedMlpsConfig(MlaMoeConfig):
    """Its stock class reads the dense layers from a list, `mlp_layer_types`, which wins if it is given."""

    def __post_init__(self, **kwargs: Any) -> None:
        if (kinds := kwargs.pop("mlp_layer_types", None)) is not None:
            self.first_k_dense_replace = kinds.count("dense")
            if list(kinds) != self._layer_kinds():
                reason = f"mlp_layer_types must list every layer, the dense before the sparse, not {kinds}."
                raise UnimplementedError(self.model_type, reason)
        super().__post_init__(**kwargs)

    def _layer_kinds(self) -> list[str]:
        dense = self.first_k_dense_replace or 0
        return ["dense" if index < dense else "sparse" for index in range(self.num_hidden_layers)]

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | {"mlp_layer_types": self._layer_kinds()}


class SparseConfig(ListedMlpsConfig, RelativeConfig):
    """V3.2's sparse attention. `indexer_loss_weight` is the weight of the indexers' loss: at 0 they do not learn."""

    fixed: ClassVar = {"rope_interleave": True}
    implemented: ClassVar = {name: each for name, each in MlaMoeConfig.implemented.items() if name != "index_topk"}
    interleaves_indexer: ClassVar[bool] = False

    def __post_init__(self, **kwargs: Any) -> None:
        kwargs.pop("layer_types", None)  # our indexer's keys go in a plain cache
        # Only this loss reaches the indexers, and Adam ignores its scale. A small one leaves clipping to the others.
        super().__post_init__(**{"indexer_loss_weight": 0.01, **kwargs})

    def shared_layers(self) -> frozenset[int]:
        return frozenset()

    def extras(self) -> Extras:
        sizes = self.index_n_heads, self.index_head_dim, self.index_topk
        return Extras(indexer=Indexing(*sizes, self.interleaves_indexer, self.shared_layers()))

    def minimums(self) -> dict[str, int]:
        indexer = {"index_n_heads": 1, "index_head_dim": self.qk_rope_head_dim, "index_topk": 1}
        return super().minimums() | indexer | {"q_lora_rank": 1, "indexer_loss_weight": 0}
