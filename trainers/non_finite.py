"""Skips a step whose loss or gradient is not finite: it changes no weight, routing bias or optimizer state."""

import logging
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from transformers import TrainerCallback

from mla_moe.modeling.parallel.plans import local_tensor
from mla_moe.trainers.balancing import backbone_of

logger = logging.getLogger(__name__)

MAX_SKIPPED_IN_A_ROW = 10


class NonFiniteGuard(TrainerCallback):
    def __init__(self) -> None:
        self.losses: list[Tensor] = []  # of this step's micro-batches
        self.skipped = self.skipped_in_a_row = 0

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.skipped = max((entry.get("skipped_steps", 0) for entry in state.log_history), default=0)
        self.skipped_in_a_row = 0

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, *, model: nn.Module, **_: Any) -> None:
        grads = [local_tensor(parameter.grad) for parameter in model.parameters() if parameter.grad is not None]
        norm = torch.nn.utils.get_total_norm(grads)
        faults = torch.stack(self.losses).isfinite().logical_not().sum() + (not norm.isfinite())
        self.losses.clear()
        if dist.is_initialized():
            dist.all_reduce(faults)
        finite = not faults
        self.skipped_in_a_row = 0 if finite else self.skipped_in_a_row + 1
        if finite:
            return
        model.zero_grad()  # optimizers pass over a parameter that has no gradient
        if (load := backbone_of(model).expert_load) is not None:
            load.zero_()
        self.skipped += 1
        logger.warning("Step %d has a loss or gradient that is not finite, and is skipped.", state.global_step + 1)
        # fp16 overflows by design, until its loss scale has come down.
        if self.skipped_in_a_row >= MAX_SKIPPED_IN_A_ROW and not args.fp16:
            raise FloatingPointError(
                f"{MAX_SKIPPED_IN_A_ROW} steps in a row had a loss or gradient that is not finite."
            )

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        control.should_log |= self.skipped_in_a_row > 0  # a resumed run finds the count in the log
        self.on_epoch_end(args, state, control)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self.skipped == state.global_step:
            control.should_save = False  # it would hold no training, and might replace a checkpoint that does

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self.skipped and self.skipped == state.global_step:
            raise FloatingPointError("Nothing was trained: every step had a loss or gradient that is not finite.")
