"""The greeting by which torch's pipeline stages open their connections."""

import torch.distributed as dist
from torch.distributed import pipelining


class PipelineStage(pipelining.PipelineStage):
    def _get_init_p2p_neighbors_ops(self) -> list[dist.P2POp]:
        """At the bottom of a V, torch 2.11 has a rank greet itself, which gloo cannot."""
        return [op for op in super()._get_init_p2p_neighbors_ops() if op.peer != dist.get_rank()]
