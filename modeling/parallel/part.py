"""One rank's part of a parallelized model, and what the ranks do with their parts together."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from mla_moe.modeling.checkpoint.reader import CheckpointReader
from mla_moe.modeling.checkpoint.shards import shards_in
from mla_moe.modeling.parallel.checkpoints import load_model, save_model
from mla_moe.modeling.parallel.dispatch import DispatchNetwork, ExpertDispatcher
from mla_moe.modeling.parallel.fsdp import reshard_root, unshard_root
from mla_moe.modeling.parallel.lockstep import Lockstep
from mla_moe.modeling.parallel.mesh import Mesh, all_gather
from mla_moe.modeling.parallel.pipeline import Pipeline
from mla_moe.modeling.parallel.plans import layer_of, tensors_of
from mla_moe.modeling.parallel.rebalancing import replace_experts, slot_loads
from mla_moe.modeling.quantization import format_of


class Part:
    """What `part_of` returns. All ranks call its methods in the same order (for `lockstep`, all of a forward group)."""

    def __init__(self, model: Any, mesh: Mesh) -> None:
        self.model, self.mesh, self.dispatcher = model, mesh, DispatchNetwork(mesh)
        self.layers = mesh.layout.layers_on(model.config, mesh.pipeline.get_local_rank())
        self.pipeline = Pipeline(model, mesh) if mesh.pipeline.size() > 1 else None
        self.moe_layers: dict[int, ExpertDispatcher] = {}
        self._lockstep = Lockstep(model.base_model, mesh)
        self._placed_at: int | None = None

    @contextmanager
    def lockstep(self) -> Iterator[None]:
        """A block in which each rank may run any number of forward passes without gradients, or none.

        All ranks leave it together. Redundant experts are then rebalanced, if that is due.
        """
        if self.pipeline is not None:
            raise ValueError("A pipeline only trains. Generate with expert, tensor or sharded parallelism.")
        if self.model.base_model.lockstep is not None:
            yield
            return
        unshard_root(self.model)
        try:
            with self._lockstep():
                yield
        finally:
            layout, passes = self.mesh.layout, self._lockstep.passes
            due = passes if self._placed_at is None else passes - self._placed_at >= layout.replace_every
            if layout.redundant_experts and due and not self._lockstep.broken:
                self.replace_experts()

    @contextmanager
    def generating(self) -> Iterator[None]:
        """`lockstep`, with the one random state that a tensor-parallel group needs to sample the same tokens."""
        with self.lockstep():
            device = self.mesh.device
            for module in torch, *([] if device.type == "cpu" else [torch.get_device_module(device)]):
                module.set_rng_state(all_gather(module.get_rng_state().to(device), self.mesh.tensor)[0].cpu())
            yield

    def agreed(self, choice: int) -> int:
        """The `choice` of the tensor-parallel group's first rank. For decisions by a clock, which differs by rank."""
        return int(all_gather(torch.tensor(choice, device=self.mesh.device), self.mesh.tensor)[0])

    def rank_loads(self) -> dict[int, list[int]]:
        """For each MoE layer, the (token, expert) pairs that each expert-parallel rank ran since the last rebalance."""
        ranks = self.mesh.expert.size()
        return {index: slot_loads(layer).view(ranks, -1).sum(1).tolist() for index, layer in self.moe_layers.items()}

    def replace_experts(self) -> None:
        """Rebalance the experts by their load since the last time. The model can then no longer train or be saved."""
        if self.mesh.layout.sharded_parallel > 1:
            raise ValueError("Experts cannot be rebalanced under sharded_parallel.")
        self._placed_at = self._lockstep.passes
        for layer in self.moe_layers.values() if self.dispatcher.links else ():
            replace_experts(layer)

    def tensors(self) -> dict[str, Tensor]:
        """The parameters and buffers of this rank's layers. Those that are sharded are DTensors."""
        if self._placed_at is not None:
            raise ValueError("The experts have been rebalanced, so this model only generates. Load it again.")
        reshard_root(self.model)
        return {name: tensor for name, tensor in tensors_of(self.model).items() if layer_of(name) in self.layers}

    def save(self, folder: str | os.PathLike[str], state_dict: Mapping[str, Tensor] | None = None) -> None:
        """The model's `save_pretrained`, into `folder`. A `state_dict` like `tensors()` is saved in place of those."""
        with torch.no_grad():
            save_model(self.model, state_dict or self.tensors(), self.mesh, Path(folder))

    def load(self, folder: str | os.PathLike[str], into: Mapping[str, Tensor] | None = None) -> None:
        """Load this rank's shards from `folder`, into the model or `into` a mapping like `tensors()`."""
        reader = CheckpointReader(shards_in(Path(folder)), format_of(self.model.config))
        load_model(into or self.tensors(), reader, self.model.config.tie_word_embeddings)


def part_of(model: nn.Module) -> Part | None:
    """This rank's `Part` of `model`, which may be wrapped, or None if `distribute` has not parallelized it."""
    return next((vars(module)["part"] for module in model.modules() if "part" in vars(module)), None)
