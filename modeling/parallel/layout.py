"""The parallel degrees, and their validation. Nothing here communicates.

From outermost to innermost, the ranks are ordered by pipeline, data-parallel replica, FSDP shard and tensor
parallelism. An expert-parallel group is consecutive ranks of one pipeline rank, and overlaps the other dimensions.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise

from mla_moe.configuration import MlaMoeConfig
from mla_moe.configuration.options import setting

DEGREES = ("expert_parallel", "tensor_parallel", "sharded_parallel", "pipeline_parallel")


@dataclass
class TrainingLayout:
    """The fields of a `Layout` that the trainers' configs have too."""

    expert_parallel: int = setting(1, "Ranks over which each layer's routed experts are sharded.")
    tensor_parallel: int = setting(1, "Ranks that share a batch, and split the attention heads and the MLPs.")
    sharded_parallel: int = setting(1, "Ranks over which FSDP shards weights, gradients and optimizer state.")
    pipeline_parallel: int = setting(1, "Ranks of a DualPipeV pipeline. Each holds two stages.")
    stage_layers: list[int] | None = field(default=None, metadata={"help": "Each stage's layers, if not even."})
    micro_batches: int | None = setting(None, "A pipeline's micro-batches, if not one for each row.")
    ranks_per_node: int | None = setting(None, "Ranks with fast links between them, if not as torchrun says.")
    fp8_dispatch: bool = setting(False, "Send tokens to their experts in FP8.")
    shard_optimizer: bool = setting(False, "ZeRO-1: shard only the optimizer's state, over each weight's replicas.")
    defer_weight_gradients: bool | None = setting(
        None, "Fill a pipeline's bubbles with them. Unset, it does so unless activation checkpointing is on."
    )


@dataclass
class Layout(TrainingLayout):
    """How to parallelize a model. Each field has its description beside it.

    The ranks that the four degrees leave over are data parallel.
    """

    redundant_experts: int = setting(0, "Extra expert slots in each layer, for replicas of its busiest experts.")
    replace_every: int = setting(1000, "Forward passes between rebalancings of the redundant experts.")
    overlap: bool = setting(False, "Dual-batch overlap: one micro-batch computes during the other's all-to-all.")
    timeout: float = setting(1800, "Seconds that a rank waits for another, in the default process group too.")

    @property
    def is_data_parallel(self) -> bool:
        return all(getattr(self, name) == 1 for name in DEGREES) and not self.shard_optimizer

    @property
    def stages(self) -> int:
        return 1 if self.pipeline_parallel == 1 else 2 * self.pipeline_parallel

    @property
    def forward_group_size(self) -> int:
        """How many consecutive ranks share collectives in a forward pass."""
        return max(self.expert_parallel, self.sharded_parallel * self.tensor_parallel)

    @property
    def overlaps_pairs(self) -> bool:
        """Whether a pipeline's paired passes take turns. FSDP follows only one pass at a time."""
        return self.expert_parallel > 1 and self.sharded_parallel == 1

    def defers(self, is_checkpointing: bool) -> bool:
        """Whether a pipeline defers weight gradients. It then keeps their operands, which checkpointing frees."""
        wanted = not is_checkpointing if self.defer_weight_gradients is None else self.defer_weight_gradients
        return wanted and self.stages > 1 and self.sharded_parallel == 1

    def expert_shards(self, config: MlaMoeConfig) -> int:
        """The FSDP degree of the routed experts. FSDP never splits a single expert."""
        if self.sharded_parallel == 1:
            return 1
        ranks = self.expert_parallel
        return math.gcd(self.forward_group_size // ranks, config.n_routed_experts // ranks)

    def expert_ranks_per_node(self, local_ranks: int) -> int:
        """How many ranks of an expert group share a node. `ranks_per_node` overrides `local_ranks`, the node's size."""
        return math.gcd(self.ranks_per_node or local_ranks, self.expert_parallel)

    def stages_of(self, position: int) -> tuple[int, ...]:
        """The stages of pipeline rank `position`. The schedule is a V, so rank 0 has the first stage and the last."""
        return tuple(sorted({position, self.stages - 1 - position}))

    def layers_of_stages(self, config: MlaMoeConfig) -> list[range]:
        """Each stage's decoder layers. The outer stages get fewer, since they have the embedding, the head and MTP."""
        counts: Sequence[int] | None = self.stage_layers
        if counts is None:
            each, spare = divmod(config.num_hidden_layers, self.stages)
            first = (self.stages - spare) // 2
            counts = [each + (first <= stage < first + spare) for stage in range(self.stages)]
        return [range(*ends) for ends in pairwise(accumulate(counts, initial=0))]

    def layers_on(self, config: MlaMoeConfig, position: int) -> set[int | None]:
        """The layers on pipeline rank `position`. None stands for the embedding, the final norm and the head."""
        trunk, ranges = config.num_hidden_layers, self.layers_of_stages(config)
        ends = [None, *range(trunk, trunk + config.num_nextn_predict_layers)] if position == 0 else []
        return {*ends, *(layer for stage in self.stages_of(position) for layer in ranges[stage])}

    def check(self, config: MlaMoeConfig, ranks: int) -> None:
        """Raise a `ValueError` that names the setting, if this layout does not fit `config` and `ranks` processes."""
        for name in (*DEGREES, "ranks_per_node", "replace_every"):
            if (value := getattr(self, name)) is not None and value < 1:
                raise ValueError(f"{name} must be at least 1, not {value}.")
        self._check_ranks(ranks)
        self._check_experts(config)
        self._check_pipeline(config)
        widths = {
            "num_attention_heads": config.num_attention_heads,
            "intermediate_size": config.intermediate_size if config.first_k_dense_replace else 0,
            "the shared experts' width": config.moe_intermediate_size * config.n_shared_experts,
        }
        for name, width in widths.items():
            if width % self.tensor_parallel:
                raise ValueError(f"tensor_parallel ({self.tensor_parallel}) must divide {name} ({width}).")

    def _check_ranks(self, ranks: int) -> None:
        for names in (("expert_parallel",), ("sharded_parallel", "tensor_parallel")):
            degrees = {name: value for name in ("pipeline_parallel", *names) if (value := getattr(self, name)) > 1}
            if ranks % math.prod(degrees.values()):
                product = " times ".join(f"{name} ({value})" for name, value in degrees.items())
                raise ValueError(f"{product} must divide the number of ranks ({ranks}), which torchrun sets.")
        for name in ("shard_optimizer", "defer_weight_gradients"):
            if getattr(self, name) and self.sharded_parallel > 1:
                raise ValueError(f"{name} cannot be combined with sharded_parallel.")
        dense = self.sharded_parallel * self.tensor_parallel
        if self.forward_group_size % dense or self.forward_group_size % self.expert_parallel:
            raise ValueError(
                f"Of expert_parallel ({self.expert_parallel}) and sharded_parallel times tensor_parallel ({dense}), "
                "one must divide the other."
            )

    def _check_experts(self, config: MlaMoeConfig) -> None:
        ranks = self.expert_parallel
        if config.n_routed_experts % ranks:
            raise ValueError(f"expert_parallel ({ranks}) must divide n_routed_experts ({config.n_routed_experts}).")
        if self.redundant_experts < 0 or self.redundant_experts % ranks:
            raise ValueError(f"redundant_experts ({self.redundant_experts}) must be a multiple of expert_parallel.")
        for name in ("fp8_dispatch", "redundant_experts", "overlap"):
            if getattr(self, name) and ranks == 1:
                raise ValueError(f"{name} needs an expert_parallel above 1.")
        if self.redundant_experts > (most := config.n_routed_experts * (ranks - 1)):
            raise ValueError(f"redundant_experts must be at most {most}, with which each rank can hold every expert.")
        for name in ("redundant_experts", "overlap"):
            if getattr(self, name) and self.sharded_parallel * self.pipeline_parallel > 1:
                raise ValueError(f"{name} cannot be combined with sharded_parallel or pipeline_parallel.")

    def _check_pipeline(self, config: MlaMoeConfig) -> None:
        layers, counts = config.num_hidden_layers, self.stage_layers
        if self.stages > layers:
            raise ValueError(
                f"pipeline_parallel ({self.pipeline_parallel}) makes {self.stages} stages, two to a rank, and the "
                f"model has only {layers} layers."
            )
        if self.stages == 1 and (counts is not None or self.micro_batches is not None or self.defer_weight_gradients):
            raise ValueError("stage_layers, micro_batches and defer_weight_gradients need a pipeline_parallel above 1.")
        if counts is not None and (len(counts) != self.stages or sum(counts) != layers or min(counts) < 1):
            raise ValueError(f"stage_layers must be {self.stages} positive counts that sum to {layers}, not {counts}.")
        if self.stages > 1 and (indexer := config.extras().indexer):
            if config.indexer_loss_weight:
                raise ValueError("A pipeline does not train indexers. Set the config's indexer_loss_weight to 0.")
            if cut := sorted(indexer.shared_layers & {stage.start for stage in self.layers_of_stages(config)}):
                raise ValueError(f"Layer {cut[0]} has no indexer, so no stage can start there. Set stage_layers.")
        if self.micro_batches is not None and self.micro_batches < self.stages:
            raise ValueError(f"micro_batches ({self.micro_batches}) must be at least the {self.stages} stages.")
