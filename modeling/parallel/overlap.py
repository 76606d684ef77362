"""Dual-batch overlap: one micro-batch computes during the other's all-to-all (§3.2.1, §3.4.1).

Each runs an ordinary forward or backward pass on its own thread. Only one thread runs at a time, and they alternate
only at `switch_micro_batch`. So every rank starts its collectives in the same order.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from contextvars import ContextVar, copy_context
from functools import partial
from threading import Semaphore
from typing import Any

import torch

_switcher: ContextVar[Callable[[], None] | None] = ContextVar("giving_way", default=None)


def switch_micro_batch() -> None:
    """Yield to the other micro-batch, if there is one, until it yields back."""
    if (switch := _switcher.get()) is not None:
        switch()


class _Handoff:
    """Each side keeps its own random state, or checkpointing would recompute dropout with other masks."""

    def __init__(self, device: torch.device) -> None:
        self.permits, self.running, self.error = (Semaphore(1), Semaphore(0)), 2, list[BaseException]()
        self.fork_rng = partial(torch.random.fork_rng, [device] * (device.type != "cpu"), device_type=device.type)

    def run(self, side: int, work: Callable[[], Any]) -> Any:
        _switcher.set(partial(self._switch, side))
        try:
            self._wait(side)
            result = work()
            while side == 0 and self.running == 2:  # the first side ends last, so its random state is what stays
                self._switch(side)
            return result
        except BaseException as error:
            self.error.append(error)
            raise
        finally:
            self.running -= 1
            self.permits[1 - side].release()

    def _switch(self, side: int) -> None:
        if self.running == 2:
            with self.fork_rng():
                self.permits[1 - side].release()
                self._wait(side)

    def _wait(self, side: int) -> None:
        self.permits[side].acquire()
        if self.error:
            raise self.error[0]


class DualBatchOverlap:
    """Runs pairs of micro-batches on `device`, the second of each on a worker thread."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.worker = device, ThreadPoolExecutor(1)

    def run(self, first: Callable[[], Any], second: Callable[[], Any]) -> tuple[Any, Any]:
        """Run `first` and `second` interleaved, and return both results."""
        handoff, kind = _Handoff(self.device), self.device.type
        # torch keeps these for each thread.
        inference, with_grad = torch.inference_mode(torch.is_inference_mode_enabled()), torch.is_grad_enabled()
        autocast = torch.autocast(kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind))
        device = nullcontext() if kind == "cpu" else torch.accelerator.device_index(self.device.index)

        def on_worker() -> Any:
            with inference, torch.set_grad_enabled(with_grad), autocast, device:
                return second()

        later = self.worker.submit(copy_context().run, handoff.run, 1, on_worker)
        return copy_context().run(handoff.run, 0, first), later.result()
