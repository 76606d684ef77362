"""Records the stages that a piece of the model launches, and replays them in one call: a CUDA graph, for the CPU.

A replay skips all Python, and any torch op. Such an op's result is memory that the tape does not know, and the first
stage that reads it marks the tape as incomplete.
"""

import threading
from collections.abc import Iterable, Sequence
from typing import Any, Self

import torch
from torch import Tensor

from mla_moe.modeling.kernels.cpu.runtime import run
from mla_moe.modeling.kernels.cpu.stages import Call


class _Recording(threading.local):
    tape: "Tape | None" = None


_recording = _Recording()


class Tape:
    """`given` are all the tensors that the piece may read without having made them."""

    def __init__(self, given: Iterable[Tensor]) -> None:
        self.words = bytearray()
        self.is_complete = True
        self._memory: dict[int, Any] = {}  # held, so that no address on the tape can dangle
        self._scratch: dict[Any, Tensor] = {}
        for tensor in given:
            self._hold(tensor)

    def __enter__(self) -> Self:
        _recording.tape = self
        return self

    def __exit__(self, *_: object) -> None:
        _recording.tape = None

    def expect(self, tensors: Iterable[Tensor]) -> None:
        """Note that a replay must bring these tensors up to date."""
        self.is_complete &= all(tensor.untyped_storage().data_ptr() in self._memory for tensor in tensors)

    def replay(self) -> None:
        run(self.words, threaded=True)

    def _hold(self, tensor: Tensor) -> Tensor:
        storage = tensor.untyped_storage()
        self._memory[storage.data_ptr()] = storage
        return tensor


def constant(made: Tensor) -> Tensor:
    return made if _recording.tape is None else _recording.tape._hold(made)


def output(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return constant(torch.empty(shape, dtype=dtype, device="cpu"))


def scratch(name: str, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Memory for use within one launch. On a tape, all layers share it."""
    if (tape := _recording.tape) is None:
        return output(shape, dtype)
    if (key := (name, shape, dtype)) not in tape._scratch:
        tape._scratch[key] = output(shape, dtype)
    return tape._scratch[key]


def launch(*calls: Call) -> None:
    words = bytearray().join([call.words for call in calls])
    run(words, threaded=any(call.tasks > 1 for call in calls))
    if (tape := _recording.tape) is not None:
        tape.words += words
        for call in calls:
            tape.expect(call.tensors)
