"""What DualPipe (§3.2.1) does within the steps that torch's `ScheduleDualPipeV` orders.

A backward pass may leave its weights' gradients for a later step, which fills a bubble. And of a paired forward and
backward pass, which torch runs one after the other, each computes during the other's all-to-all.
"""

from functools import partial
from typing import Any

import torch
from torch.distributed.pipelining import ScheduleDualPipeV

from mla_moe.modeling.compat.pipelining_internals import PipelineStage
from mla_moe.modeling.kernels.weight_gradients import Work, deferring
from mla_moe.modeling.parallel.overlap import DualBatchOverlap


@torch.no_grad()
def _run_all(queue: list[Work]) -> None:
    while queue:
        queue.pop(0)()  # so that each frees its tensors


class DualPipeStage(PipelineStage):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        kwargs["dw_builder"] = lambda: partial(_run_all, self.deferred or [])
        super().__init__(*args, **kwargs)
        self.deferred: list[Work] | None = None
        self.paired: dict[int, Any] = {}  # by micro-batch: what runs its forward pass together with a backward pass

    def forward_one_chunk(self, fwd_chunk_id: int, *args: Any, **kwargs: Any) -> Any:
        forward = partial(super().forward_one_chunk, fwd_chunk_id, *args, **kwargs)
        return self.paired.pop(fwd_chunk_id)(forward)[0] if fwd_chunk_id in self.paired else forward()

    def backward_one_chunk(
        self, bwd_chunk_id: int, loss: Any = None, full_backward: bool = True, last_backward: bool = False
    ) -> None:
        if bwd_chunk_id in self.fwd_cache:  # or else it has run, with its forward pass
            with deferring(not full_backward) as self.deferred:
                super().backward_one_chunk(bwd_chunk_id, loss, full_backward, last_backward)

    def backward_early(self, chunk: int, schedule: ScheduleDualPipeV) -> None:
        """Do what the schedule would after the paired forward pass. The last stage's output is its loss."""
        receives = schedule.bwd_recv_ops.get((self.stage_index, chunk), [])
        while receives:
            receives.pop().wait()
        self.backward_one_chunk(chunk, self.fwd_cache[chunk][0][0])

    # In `eval`, the schedule still hands gradients between a rank's two stages, and would fail for lack of them.
    def get_local_bwd_output(self, mb_index: int) -> Any:
        return super().get_local_bwd_output(mb_index) if self.has_backward else None

    def set_local_bwd_input(self, next_stage_bwd_outputs: Any, mb_index: int) -> None:
        if self.has_backward:
            super().set_local_bwd_input(next_stage_bwd_outputs, mb_index)


def overlap_pairs(schedule: ScheduleDualPipeV, stages: dict[int, DualPipeStage], overlap: DualBatchOverlap) -> None:
    actions: list[Any] = schedule.pipeline_order[schedule.rank]
    for forward, backward in (action.sub_actions for action in actions if action.sub_actions):
        second = partial(stages[backward.stage_index].backward_early, backward.microbatch_index, schedule)
        stages[forward.stage_index].paired[forward.microbatch_index] = partial(overlap.run, second=second)
