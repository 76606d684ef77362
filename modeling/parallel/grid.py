"""A layout's process groups, and this rank's place in each."""

import functools
import os
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor

from mla_moe.configuration import MlaMoeConfig
from mla_moe.modeling.parallel.layout import Layout

# Among whom a tensor is cut, apart from any sharding.
Axis = Literal["tensor", "expert"] | None


@dataclass(frozen=True)
class Peers:
    """This rank and some others, in rising order. A rank that is alone has no process group."""

    ranks: tuple[int, ...]
    index: int
    group: Any

    def __len__(self) -> int:
        return len(self.ranks)

    def sum(self, tensor: Tensor) -> Tensor:
        """In place."""
        if self.group is not None:
            dist.all_reduce(tensor, group=self.group)
        return tensor

    def first(self, tensor: Tensor) -> Tensor:
        """The first rank's, in place."""
        if self.group is not None:
            dist.broadcast(tensor, self.ranks[0], self.group)
        return tensor

    def each(self, tensor: Tensor) -> list[Tensor]:
        if self.group is None:
            return [tensor]
        gathered = [torch.empty_like(tensor) for _ in self.ranks]
        dist.all_gather(gathered, tensor, self.group)
        return gathered


@functools.cache
def _peers(world: Any, teams: tuple[tuple[int, ...], ...], timeout: float) -> Peers:
    """`world` keeps apart the groups of two jobs in one process."""
    rank = 0 if world is None else world.rank()
    [own] = (team for team in teams if rank in team)
    if len(own) == 1:
        return Peers(own, 0, None)
    group, _ = dist.new_subgroups_by_enumeration(list(map(list, teams)), timedelta(seconds=timeout))
    return Peers(own, own.index(rank), group)


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


class Grid:
    """Every rank must build it, in the same order as its other collective calls."""

    def __init__(self, layout: Layout, config: MlaMoeConfig, device: torch.device) -> None:
        layout.check(config, ranks := world_size())
        self.layout, self.device = layout, device

        def along(shape: tuple[int, ...], *dims: int) -> Peers:
            numbers = torch.arange(ranks, device="cpu").view(layout.pipeline_parallel, -1, *shape)
            teams = numbers.movedim(dims, tuple(range(-len(dims), 0))).flatten(-len(dims))
            return _peers(
                dist.group.WORLD, tuple(map(tuple, teams.reshape(-1, teams.shape[-1]).tolist())), layout.timeout
            )

        dense = layout.sharded_parallel, layout.tensor_parallel
        sparse = layout.expert_shards(config), layout.expert_parallel
        self.world, self.pipeline, self.stage = along((), 0, 1), along((), 0), along((), 1)
        self.team = along((layout.team,), 2)
        self.data = along(dense, 1, 2)  # one rank for each batch
        self.tensor, self.expert = along(dense, 3), along(sparse, 3)
        self._shards = along(dense, 2), along(sparse, 2)
        # Those who hold the same piece of a tensor, by its axis and by whether it is sharded.
        self.holders: dict[tuple[Axis, bool], Peers] = {
            (None, False): self.stage,
            (None, True): along(dense, 1, 3),
            ("tensor", False): self.data,
            ("tensor", True): along(dense, 1),
            ("expert", False): along(sparse, 1, 2),
            ("expert", True): along(sparse, 1),
        }
        per_node = layout.expert_ranks_per_node(int(os.environ.get("LOCAL_WORLD_SIZE", ranks)))
        nodes = layout.expert_parallel // per_node, per_node
        self.across_nodes, self.within_node = along(nodes, 2), along(nodes, 3)

    def wait_for_all(self) -> None:
        self.world.sum(torch.zeros(1, device=self.device)).item()

    def shards(self, axis: Axis) -> Peers:
        return self._shards[axis == "expert"]
