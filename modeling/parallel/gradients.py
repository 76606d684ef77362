"""After a step's last backward pass: the gradients' mean over the ranks, and their clipping."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.utils import get_total_norm

from mla_moe.modeling.compat.torch_internals import reducing_by_dimension
from mla_moe.modeling.parallel.mesh import Mesh, all_gather
from mla_moe.modeling.parallel.plans import local_tensor, split_of, whole_tensor


def average_gradient(name: str, grad: Any, mesh: Mesh, left_out: str | None = None) -> Tensor:
    """Average `grad` in place, over the mesh dimensions that its own mesh lacks. FSDP has done those that it has.

    Over the dimension that is `left_out`, the caller will sum it.
    """
    ranks = mesh.holding(split_of(name)[0])
    own, local = grad.device_mesh.mesh_dim_names if hasattr(grad, "device_mesh") else (), local_tensor(grad)
    # Where the trainers multiply a rank's loss by the count of batches, a pipeline has already run its backward pass.
    scale = mesh.data.size() if mesh.pipeline.size() > 1 else 1
    for dim in ranks.mesh_dim_names:
        if dim not in (*own, left_out) and ranks[dim].size() > 1:
            dist.all_reduce(local, group=ranks.get_group(dim))
        scale /= 1 if dim in own and dim in ("replicate", "shard") else ranks[dim].size()
    local.mul_(scale)
    return grad


def clip_gradients(grads: Sequence[Tensor], max_norm: float, mesh: Mesh) -> Tensor:
    """Returns the norm before clipping. torch's `clip_grad_norm_` takes only one mesh, and knows of no pipeline."""
    alike = defaultdict[Any, list[Tensor]](list)
    for grad in grads:
        alike[getattr(grad, "device_mesh", None), getattr(grad, "placements", None)].append(grad)
    with reducing_by_dimension():
        squares = [whole_tensor(get_total_norm(each)).float().square() for each in alike.values()]
    # One rank speaks for each pipeline rank's devices, so that replicas clip by the very same factor.
    norm = all_gather(sum(squares, torch.zeros((), device=mesh.device)), mesh.world)[:: mesh.dense.size()].sum().sqrt()
    if (factor := float(max_norm / (norm + 1e-6))) < 1:
        for grad in grads:
            local_tensor(grad).mul_(factor)
    return norm
