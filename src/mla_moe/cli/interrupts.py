"""Ctrl-C during training: the step ends, a checkpoint is saved, and only then does the command stop."""

import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from transformers import Trainer, TrainerCallback

_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class _SaveAndStop(TrainerCallback):
    def __init__(self, trainer: Trainer) -> None:
        self.accelerator = trainer.accelerator
        self.is_asked = self.is_stopping = False

    def ask(self, *_: Any) -> None:
        if self.is_asked:
            raise KeyboardInterrupt
        self.is_asked = True
        if self.accelerator.is_local_main_process:
            print("\nStopping after this step, with a checkpoint. Ctrl-C again stops at once.", file=sys.stderr)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        # The ranks get the signal at different moments, and must all save the same step.
        votes = torch.tensor(int(self.is_asked), device=args.device)
        if dist.is_initialized():
            dist.all_reduce(votes)
        self.is_stopping = bool(votes) and not control.should_training_stop
        control.should_save |= self.is_stopping

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self.is_stopping:
            self.accelerator.wait_for_everyone()
            if state.is_world_process_zero:
                print(f"\nSaved step {state.global_step}. Add --resume to the same command to go on.", file=sys.stderr)
            raise KeyboardInterrupt


@contextmanager
def saving_on_interrupt(trainer: Trainer) -> Iterator[None]:
    trainer.add_callback(callback := _SaveAndStop(trainer))
    previous = {number: signal.signal(number, callback.ask) for number in _SIGNALS}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
