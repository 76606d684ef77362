"""Expert parallelism's all-to-all dispatch and combine (§3.2.2). No token is dropped.

Dispatch has two hops. A token is sent once to each node that has any of its experts, to the rank with the sender's
local index. That rank forwards it once to each rank of the node that needs it. Combine retraces the hops, and sums at
each.
"""

from contextvars import ContextVar
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.fsdp import FSDPModule

from mla_moe.modeling.kernels.matmul import compute_dtype
from mla_moe.modeling.kernels.routing import Routing
from mla_moe.modeling.lora.factors import unwrap_experts
from mla_moe.modeling.moe import MoE
from mla_moe.modeling.parallel.collectives import Link, TokenExchange
from mla_moe.modeling.parallel.mesh import Mesh
from mla_moe.modeling.parallel.placement import ExpertPlacement
from mla_moe.modeling.parallel.plans import all_reduce, local_shards

# Set while a rank runs a forward pass only to join the others' collectives. It then dispatches no token.
in_dummy_pass = ContextVar("standing_by", default=False)

_NOT_HERE = -1  # marks a choice whose expert this copy of the token does not reach


class _SumByToken(torch.autograd.Function):
    """Sums the rows of each token, in fp32. torch's `index_add` would save all the rows for its backward pass."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, owners: Tensor, count: int) -> Tensor:
        ctx.save_for_backward(owners)
        total = rows.new_zeros(count, rows.shape[1], dtype=torch.promote_types(rows.dtype, torch.float32))
        return total.index_add_(0, owners, rows.to(total.dtype)).to(rows.dtype)

    @staticmethod
    def backward(ctx: Any, *output_grads: Tensor) -> tuple[Tensor, None, None]:
        return output_grads[0].index_select(0, *ctx.saved_tensors), None, None


class _Hop:
    """One all-to-all hop. Constructing it starts the dispatch. Each peer leads to `span` consecutive expert slots."""

    def __init__(self, link: Link, span: int, fp8: bool, rows: Tensor, gates: Tensor, slots: Tensor) -> None:
        peers, self.count = link.peers.size(), len(rows)
        targets = torch.where(slots == _NOT_HERE, peers, slots // span).long()  # [tokens, top_k]
        wanted = targets.new_zeros(peers + 1, len(rows), dtype=torch.bool).scatter_(0, targets.T, True)[:peers]
        counts = wanted.sum(1).repeat(2, 1)
        dist.all_to_all_single(counts[1], counts[0], group=link.peers.get_group())
        sends, receives = counts.tolist()
        target, self.tokens = wanted.nonzero(as_tuple=True)
        slots = torch.where(targets[self.tokens] == target[:, None], slots[self.tokens] % span, _NOT_HERE)
        self.dispatch, self.combine = TokenExchange(link, sends, receives, fp8), TokenExchange(link, receives, sends)
        self.handle = self.dispatch.start(rows.index_select(0, self.tokens), gates.index_select(0, self.tokens), slots)

    def received(self) -> tuple[Tensor, ...]:
        """Wait for the dispatch. Returns the rows, gates and expert slots that the peers sent."""
        return self.dispatch.finish(self.handle)

    def start_combine(self, results: Tensor) -> None:
        self.handle = self.combine.start(results)

    def finish_combine(self) -> Tensor:
        return _SumByToken.apply(self.combine.finish(self.handle)[0], self.tokens, self.count)


class DispatchNetwork:
    """The inter-node and intra-node links of `mesh`. All MoE layers share them, and their traffic counters."""

    def __init__(self, mesh: Mesh) -> None:
        self.mesh = mesh
        self.across_nodes, self.within_node = Link(mesh.across_nodes), Link(mesh.within_node)
        self.links = [link for link in (self.across_nodes, self.within_node) if link.peers.size() > 1]

    def set_delay(self, seconds: float) -> None:
        """Simulate a slow network: each dispatch and combine on the outermost link takes at least `seconds`."""
        for link in self.links[:1]:
            link.delay = seconds


class ExpertDispatcher:
    """Runs an `MoE`'s experts across ranks. The ranks of a tensor-parallel group each dispatch a share of the tokens.

    Args:
        moe: The layer, which holds only this rank's experts.
        network: The links to send tokens over.
        placement: Which expert is in which slot.
    """

    def __init__(self, moe: MoE, network: DispatchNetwork, placement: ExpertPlacement) -> None:
        self.moe, self.network, self.placement = moe, network, placement

    def __call__(self, x: Tensor, routing: Routing) -> Tensor:
        tokens = x.flatten(0, -2)
        peers, count = self.network.mesh.tensor, 0 if in_dummy_pass.get() else len(tokens)
        start, end = (count * (peers.get_local_rank() + side) // peers.size() for side in (0, 1))
        rows, slots = tokens[start:end].to(compute_dtype(x)), self.placement.slots_for(routing.chosen[start:end])
        routed, shared = self._routed_and_shared(x, rows, routing.gates[start:end], slots)
        if len(routed) < len(tokens):
            routed = F.pad(routed, (0, 0, start, len(tokens) - end))
        return all_reduce(routed.view_as(x).to(x.dtype) + shared, peers)

    def _routed_and_shared(self, x: Tensor, rows: Tensor, gates: Tensor, slots: Tensor) -> tuple[Tensor, Tensor]:
        links, fp8 = self.network.links, self.network.mesh.layout.fp8_dispatch
        if not links:
            return self._run_local_experts(rows, gates, slots), self.moe.shared_experts(x)
        span = len(self.placement.experts) // links[0].peers.size()
        outer = _Hop(links[0], span, fp8, rows, gates, slots)
        shared = self.moe.shared_experts(x)
        if len(links) == 1:
            outer.start_combine(self._run_local_experts(*outer.received()))
        else:
            inner = _Hop(links[1], span // links[1].peers.size(), fp8, *outer.received())
            inner.start_combine(self._run_local_experts(*inner.received()))
            outer.start_combine(inner.finish_combine())
        return outer.finish_combine(), shared

    def _run_local_experts(self, rows: Tensor, gates: Tensor, slots: Tensor) -> Tensor:
        """Tokens differ in how many of their experts are local, so each (token, expert) pair becomes a top-1 row."""
        if idle := not len(rows):  # no kernel gets an empty batch, and every weight gets its gradient
            rows, gates, slots = (F.pad(each, (0, 0, 0, 1)) for each in (rows, gates, slots))
        owners, places = (slots != _NOT_HERE).nonzero(as_tuple=True)
        choices = slots[owners, places, None].long(), gates[owners, places, None]
        # Not by hooks, which would turn unpadding off. Only experts that FSDP gathers at their call have those.
        with local_shards(each for each in self.moe.experts.modules() if not isinstance(each, FSDPModule)):
            experts, lora = unwrap_experts(self.moe.experts)
            results = _SumByToken.apply(experts(rows.index_select(0, owners), *choices, lora), owners, len(rows))
        return results[:0] if idle else results
