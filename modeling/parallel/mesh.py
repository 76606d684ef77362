"""A layout's device meshes. As in torchtitan, the experts have a second mesh over the same ranks."""

import functools
import math
import os
from datetime import timedelta
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from mla_moe.configuration import MlaMoeConfig
from mla_moe.modeling.parallel.layout import Layout


class _OneRank:
    """Stands in for every mesh where no process group exists, since a `DeviceMesh` would start one."""

    mesh_dim_names = ()

    def __getitem__(self, _: Any) -> Self:
        return self

    def size(self) -> int:
        return 1

    def get_local_rank(self) -> int:
        return 0


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


@functools.cache
def _device_mesh(job: Any, device_type: str, timeout: float, **sizes: int) -> Any:
    """The size of -1 takes the ranks that are left. `job`, the default group, keeps a second job from the cache."""
    if job is None:
        return _OneRank()
    shape = tuple(size if size > 0 else job.size() // -math.prod(sizes.values()) for size in sizes.values())
    mesh = init_device_mesh(device_type, shape, mesh_dim_names=tuple(sizes))
    for group in mesh.get_all_groups():
        group.set_timeout(timedelta(seconds=timeout))
    return mesh


@torch.no_grad()
def all_gather(tensor: Tensor, mesh: DeviceMesh) -> Tensor:
    """Every rank's `tensor`, stacked in the order of the one-dimensional `mesh`."""
    gathered = tensor.expand(mesh.size(), *tensor.shape).clone(memory_format=torch.contiguous_format)
    if mesh.size() > 1:
        dist.all_gather(list(gathered), tensor.contiguous(), mesh.get_group())
    return gathered


class Mesh:
    """The meshes of `layout`, which is checked against `config`. Constructing it is a collective call.

    `dense` and `sparse` each span one pipeline rank's devices, as (replicate, shard, tensor) and as (replicate, shard,
    expert). The others have one dimension. `data` has one rank for each batch.
    """

    def __init__(self, layout: Layout, config: MlaMoeConfig, device: torch.device) -> None:
        layout.check(config, ranks := world_size())
        self.layout, self.device = layout, device
        pipeline, tensor, expert = layout.pipeline_parallel, layout.tensor_parallel, layout.expert_parallel
        per_node = layout.expert_ranks_per_node(int(os.environ.get("LOCAL_WORLD_SIZE", ranks)))
        make = functools.partial(_device_mesh, dist.group.WORLD, device.type, layout.timeout)
        dense = make(pipeline=pipeline, replicate=-1, shard=layout.sharded_parallel, tensor=tensor)
        sparse = make(pipeline=pipeline, replicate=-1, shard=layout.expert_shards(config), expert=expert)
        nodes = make(others=-1, across=expert // per_node, within=per_node)
        self.dense, self.sparse = dense["replicate", "shard", "tensor"], sparse["replicate", "shard", "expert"]
        self.pipeline, self.tensor, self.expert = dense["pipeline"], dense["tensor"], sparse["expert"]
        self.across_nodes, self.within_node = nodes["across"], nodes["within"]
        self.world, self.data = make(world=-1), make(pipeline=pipeline, data=-1, tensor=tensor)["data"]
        self.forward_group = make(others=-1, forward=layout.forward_group_size)["forward"]

    def holding(self, axis: str | None) -> Any:
        """The mesh of the tensors that are split over `axis`, or over none."""
        return self.sparse if axis == "expert" else self.dense

    def any(self, flag: bool = False) -> bool:
        """Whether any rank passes true. It is also a barrier."""
        return bool(all_gather(torch.tensor(flag, device=self.device), self.world).any())
