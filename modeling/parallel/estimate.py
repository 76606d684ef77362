"""The planner's model of one device, from which its memory, traffic and pipeline bubble are estimated.

Weights are counted tensor by tensor, sharded as `distribute` shards them. Activations are counted from what our ops
save. The experts' load is assumed to be even, and the allocator's and the libraries' overhead is left out.
"""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from mla_moe.configuration import MlaMoeConfig
from mla_moe.modeling.heads import MlaMoeForCausalLM
from mla_moe.modeling.moe import Experts
from mla_moe.modeling.parallel.fsdp import is_shardable
from mla_moe.modeling.parallel.layout import Layout
from mla_moe.modeling.parallel.plans import layer_of, split_of
from mla_moe.modeling.quantization import format_of

_LARGEST_COUNT = 10**9


def check_count(name: str, count: int) -> None:
    if not 1 <= count <= _LARGEST_COUNT:
        raise ValueError(f"{name} must be from 1 to {_LARGEST_COUNT:,}, not {count}.")


@dataclass
class Workload:
    """The job to plan for. Its fields are flags of `mla-moe plan`."""

    task: str = field(default="train", metadata={"choices": ["train", "lora", "generate"]})
    rows: int = field(
        default=1, metadata={"help": "The per-device batch. A pipeline gets at least one for each stage."}
    )
    length: int = field(default=4096, metadata={"help": "Tokens in a row."})
    gradient_accumulation_steps: int = 1
    activation_checkpointing: bool = True
    dtype: str = field(default="bfloat16", metadata={"choices": ["bfloat16", "float32"]})
    lora_r: int = 16

    def __post_init__(self) -> None:
        for name in ("rows", "length", "gradient_accumulation_steps", "lora_r"):
            check_count(name, getattr(self, name))

    @property
    def itemsize(self) -> int:
        return getattr(torch, self.dtype).itemsize


class TensorKind(NamedTuple):
    """A class of tensors that every layout shards in the same way."""

    layer: int | None
    axis: str | None
    shardable: bool
    itemsize: float
    trained: bool


def kinds_of(config: MlaMoeConfig, work: Workload) -> Counter[TensorKind]:
    """Count the elements of each kind in the model of `config`. Weights stay quantized unless `work` trains them."""
    with torch.device("meta"):
        model = MlaMoeForCausalLM(config)
    format = None if work.task == "train" else format_of(config)
    counts = Counter[TensorKind]()

    def add(name: str, shape: tuple[int, ...], itemsize: float, trained: bool) -> None:
        counts[TensorKind(layer_of(name), split_of(name)[0], is_shardable(name), itemsize, trained)] += math.prod(shape)

    for name, weight in model.named_parameters():
        itemsize = format.bytes_per_value if format and format.covers(name) else work.itemsize
        add(name, weight.shape, itemsize, work.task == "train")
        if work.task == "lora" and "_proj" in name and weight.ndim > 1:
            (*stack, outputs, inputs), module = weight.shape, name.removesuffix(".weight")
            # PEFT gives a stack the rank of all the projections in it.
            rank = work.lora_r * math.prod(stack) * Experts.matrices.get(name.rpartition(".")[2], 1)
            add(f"{module}.lora_A.weight", (rank, inputs), 4, True)
            add(f"{module}.lora_B.weight", (outputs, rank), 4, True)
    return counts


class LocalTensors(NamedTuple):
    """One rank's share of a kind of tensor."""

    kind: TensorKind
    numel: float  # on one rank, while they are gathered
    fsdp_size: int
    replicas: int
    optimizer_slices: int

    @property
    def gathered(self) -> float:
        return self.numel * self.kind.itemsize

    @property
    def bytes(self) -> float:
        return self.gathered / self.fsdp_size


@dataclass
class Device:
    """One device of a job.

    Args:
        config: The model's config.
        work: The job.
        kinds: The result of `kinds_of`.
        layout: The parallel layout.
        ranks: The world size.
        position: The device's pipeline rank.
    """

    config: MlaMoeConfig
    work: Workload
    kinds: Counter[TensorKind]
    layout: Layout
    ranks: int
    position: int = 0

    def __post_init__(self) -> None:
        config, layout = self.config, self.layout
        held = layout.layers_on(config, self.position)
        self.layers = [layer for layer in held if layer is not None]
        self.local_tensors = list(self._local_tensors(held))
        self.trains = self.work.task != "generate"
        self.micro_batches = 1 if layout.stages == 1 else layout.micro_batches or max(self.work.rows, layout.stages)
        self.tokens = -(-self.work.rows // self.micro_batches) * self.work.length  # of one micro-batch
        self.defers = self.work.task == "train" and layout.defers(self.work.activation_checkpointing)
        self.per_node = layout.expert_ranks_per_node(self.ranks)

    def _local_tensors(self, held: set[int | None]) -> Iterator[LocalTensors]:
        config, layout = self.config, self.layout
        degrees = {None: 1, "tensor": layout.tensor_parallel, "expert": layout.expert_parallel}
        for kind, count in self.kinds.items():
            if kind.layer in held:
                is_expert = kind.axis == "expert"
                fsdp_size = layout.expert_shards(config) if is_expert else layout.sharded_parallel
                fsdp_size = fsdp_size if kind.shardable else 1
                copies = 1 + is_expert * layout.redundant_experts / config.n_routed_experts
                replicas = self.ranks // (layout.pipeline_parallel * degrees[kind.axis] * fsdp_size)
                slices = replicas // (1 if kind.axis else layout.tensor_parallel) if layout.shard_optimizer else 1
                yield LocalTensors(kind, count * copies / degrees[kind.axis], fsdp_size, replicas, slices)

    def is_moe(self, layer: int) -> bool:
        return layer >= self.config.first_k_dense_replace

    @property
    def bubble(self) -> float:
        """The idle share of a step, for equal stages whose backward pass takes twice their forward pass.

        It is the paper's (PP / 2 - 1)(F&B + B - 3W), where F&B = F + B, and W is half of B if it is deferred, else 0.
        """
        idle = (2 if self.defers else 5) * (self.layout.pipeline_parallel - 1)
        return idle / (idle + 6 * self.micro_batches)
