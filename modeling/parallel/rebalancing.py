"""Rebalances redundant experts: plans a placement from the measured load, and moves the weights between ranks."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

from mla_moe.modeling.parallel.collectives import AllToAll, Link
from mla_moe.modeling.parallel.dispatch import ExpertDispatcher
from mla_moe.modeling.parallel.mesh import all_gather
from mla_moe.modeling.parallel.placement import plan_placement
from mla_moe.modeling.parallel.plans import local_tensor, replace_tensor, set_expert_count, split_of, tensors_of


def slot_loads(layer: ExpertDispatcher) -> Tensor:
    """The (token, expert) pairs that each slot has run since `layer` was last rebalanced."""
    return all_gather(layer.placement.load, layer.network.mesh.expert).sum(0)


def replace_experts(layer: ExpertDispatcher) -> None:
    """Rebalance `layer`, unless it had no token. The whole expert group calls this between the same two passes."""
    mesh, placement = layer.network.mesh, layer.placement
    load = torch.tensor(placement.experts).bincount(slot_loads(layer).cpu().double()).tolist()
    if any(load):
        slots, nodes = len(load) + mesh.layout.redundant_experts, mesh.across_nodes.size()
        planned = plan_placement(load, slots, mesh.expert.size(), nodes, layer.moe.rule.groups)
        _move(layer.moe.experts, mesh.expert, placement.experts, planned)
        placement.assign(planned)


@torch.inference_mode(False)
@torch.no_grad()
def _move(experts: nn.Module, peers: DeviceMesh, before: Sequence[int], after: Sequence[int]) -> None:
    """Move weights, scales and LoRA factors to their new slots. An expert that a rank has already is not sent."""
    ranks, me = peers.size(), peers.get_local_rank()
    held, wanted = (torch.tensor(slots).view(ranks, -1).tolist() for slots in (before, after))
    holders = {expert: rank for rank, own in enumerate(held) for expert in own}
    sources = [[rank if each in held[rank] else holders[each] for each in own] for rank, own in enumerate(wanted)]
    leaving = [
        held[me].index(expert)
        for own, origins in zip(wanted, sources, strict=True)
        for expert, origin in zip(own, origins, strict=True)
        if origin == me
    ]
    sends, receives = [own.count(me) for own in sources], [sources[me].count(rank) for rank in range(ranks)]
    arrival_order = torch.tensor(sources[me]).argsort(stable=True).argsort()
    for name, tensor in tensors_of(experts).items():
        dim, local = split_of(f"mlp.experts.{name}")[1], local_tensor(tensor)
        # As bytes, since quantized values cannot be indexed everywhere.
        rows = local.movedim(dim, 0).reshape(len(held[me]), -1).contiguous().view(torch.uint8)
        [arrived] = AllToAll(Link(peers), [rows[leaving]], sends, receives).wait()
        moved = arrived[arrival_order].view(local.dtype).view(-1, *local.movedim(dim, 0).shape[1:]).movedim(0, dim)
        replace_tensor(experts, name, DTensor.from_local(moved.contiguous(), peers, [Shard(dim)]))
    set_expert_count(experts, len(wanted[me]))
