"""ZeRO-1 (§3.2): each replica of a weight keeps the optimizer's state for one slice of it, and updates that slice.

A step's gradients are reduce-scattered and its new weights all-gathered, which sends as much as an all-reduce. torch's
`ZeroRedundancyOptimizer` deals out whole tensors over one group, and gathers its state on one rank to save it.
"""

from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from mla_moe.modeling.parallel.mesh import Mesh
from mla_moe.modeling.parallel.plans import local_tensor, split_of


class OptimizerSlice:
    """`tensor` is this replica's copy of its slice of `weight`, along a dimension that nothing else splits."""

    def __init__(self, name: str, weight: Tensor, mesh: Mesh) -> None:
        self.weight, self.ranks = weight, mesh.holding(split_of(name)[0])
        self.split = weight.placements[0] if isinstance(weight, DTensor) else Replicate()
        self.slicing = Shard(int(self.split == Shard(0)))
        self.tensor = self._move(weight, Replicate(), self.slicing).clone()

    def _move(self, tensor: Tensor, before: Placement, after: Placement) -> DTensor:
        """Change how the replicas hold `tensor`."""
        like: dict[str, Any] = {"shape": self.weight.shape, "stride": self.weight.stride()}
        placed = DTensor.from_local(local_tensor(tensor), self.ranks, [before, Replicate(), self.split], **like)
        return placed.redistribute(placements=[after, Replicate(), self.split])

    def reduce_scatter(self, grad: Tensor) -> Tensor:
        """Also takes the slice anew, since the weight may have been loaded or edited after the last step."""
        local_tensor(self.tensor).copy_(local_tensor(self._move(self.weight, Replicate(), self.slicing)))
        return self._move(grad, Partial(), self.slicing)

    def all_gather(self) -> None:
        local_tensor(self.weight).copy_(local_tensor(self._move(self.tensor, self.slicing, Replicate())))
