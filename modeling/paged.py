"""The cache that decoding runs on: one pool of token slots, and for each row the list of its own.

So rows can differ in length, share a prompt's slots, drop rejected drafts, and leave the batch, all without a copy.
"""

import sys
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mla_moe.modeling import kernels
from mla_moe.modeling.kernels.dispatch import gpu_kernels
from mla_moe.modeling.kernels.visibility import Visibility
from mla_moe.modeling.replay import GpuTables, Recording, recording_for, replayable_weights

RUN = 32  # a row takes at least this many slots at a time, so that its keys lie together
_SPARE = 256
_MAX_REPLAYED_TOKENS = 128  # beyond, Python is a small part of a pass


def with_room(needed: int) -> int:
    return needed + max(_SPARE, needed // 4)


class Pool:
    """Each layer's [slots, rank] latents and [slots, rope] rotary keys. The model must not change while it is used."""

    def __init__(self) -> None:
        self.capacity = self.taken = 0
        self.limit = sys.maxsize  # the capacity passes it only if more slots than that are in use
        # Set, it fixes the form of attention. The cheaper one depends on the other rows, and the two round differently.
        self.in_latent_space: bool | None = None
        self.layers: dict[int, tuple[Tensor, ...]] = {}
        self.weights: dict[tuple[nn.Module, ...], list[Tensor] | None] = {}
        self._fresh = 0  # the slots from here on have never been taken
        self._released = array("q")

    def expect(self, slots: int) -> None:
        """Make room for this many more."""
        self._grow(min(self.taken + slots, self.limit))

    def take(self, slots: int) -> np.ndarray:
        self.taken += slots
        self._grow(self.taken)
        kept = max(0, len(self._released) - slots)
        reused = np.sort(self._released[kept:])
        del self._released[kept:]
        start, self._fresh = self._fresh, self._fresh + slots - len(reused)
        return np.concatenate([reused, np.arange(start, self._fresh)])

    def release(self, slots: np.ndarray) -> None:
        """Take back slots that no row will read again."""
        self.taken -= len(slots)
        self._released.extend(slots.tolist())
        for parts in self.layers.values() if len(slots) else ():
            for part in parts:
                part[slots] = 0

    def _grow(self, needed: int) -> None:
        if needed > self.capacity:
            self.capacity = max(needed, min(with_room(needed), self.limit))
            for index, parts in self.layers.items():
                self.layers[index] = tuple(map(self._room_for, parts))

    def parts(self, layer_idx: int, *like: Tensor) -> tuple[Tensor, ...]:
        if layer_idx not in self.layers:
            self.layers[layer_idx] = tuple(self._room_for(each.new_empty(0, each.shape[-1])) for each in like)
        return self.layers[layer_idx]

    @torch.inference_mode(False)  # so that torch counts its own writes, which a replay would miss
    def _room_for(self, held: Tensor) -> Tensor:
        # Zeros: the reference attention gives unused slots a weight of zero, which would not cancel a stray NaN.
        return F.pad(held, (0, 0, 0, self.capacity - len(held)))


@dataclass(eq=False)
class Row:
    """The first `length` of `slots` hold a sequence. The others are the row's own, for its next tokens."""

    slots: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))
    length: int = 0

    def fork(self) -> "Row":
        return Row(self.slots[: self.length].copy(), self.length)


class PagedCache:
    """Some rows of a pool, as a batch. Each forward pass appends its tokens to every row."""

    def __init__(self, pool: Pool, rows: Sequence[Row]) -> None:
        self.pool, self.rows = pool, list(rows)
        self.longest = 0  # of the rows in the current pass, with its tokens
        self._past = np.zeros(len(rows), np.int64)
        self._resize(0)

    def _resize(self, width: int) -> None:
        self._table = np.zeros((len(self.rows), width), np.int64)
        self._listed = [0] * len(self.rows)
        self._tensors = torch.from_numpy(self._past), torch.from_numpy(self._table)
        self._on_gpu: GpuTables | None = None
        self._recordings: dict[tuple[object, ...], Recording] = {}
        self._capacity = self.pool.capacity

    def open(self, hidden: Tensor) -> Visibility:
        """Find slots for a pass's tokens."""
        tokens, listed_before = hidden.shape[1], list(self._listed)
        self._past[:] = lengths = [row.length for row in self.rows]
        self.longest = max(lengths) + tokens
        for row in self.rows:
            row.length += tokens
            if row.length > len(row.slots):
                row.slots = np.concatenate([row.slots, self.pool.take(max(RUN, row.length - len(row.slots)))])
        if self.longest > self._table.shape[1] or self._capacity != self.pool.capacity:
            self._resize(with_room(self.longest))
        for index, row in enumerate(self.rows):
            if (listed := self._listed[index]) < row.length:
                self._listed[index] = end = min(len(row.slots), self._table.shape[1])
                self._table[index, listed:end] = row.slots[listed:end]
        if self._on_gpu is not None:
            self._on_gpu.update(slots_changed=self._listed != listed_before)
        elif gpu_kernels(hidden, "paged decoding") is not None:
            self._on_gpu = GpuTables(*self._tensors, hidden.device)
        else:
            return Visibility(tokens, self._tensors[0], slots=self._tensors[1])
        return Visibility(tokens, self._on_gpu.past, slots=self._on_gpu.slots)

    def store(self, layer_idx: int, latent: Tensor, rope_key: Tensor, visibility: Visibility) -> tuple[Tensor, Tensor]:
        """Write a layer's new tokens, and return its whole pool."""
        latents, rope_keys = self.pool.parts(layer_idx, latent, rope_key)
        return kernels.store(latents, latent, visibility), kernels.store(rope_keys, rope_key, visibility)

    def reorder_cache(self, sources: Tensor) -> None:
        """Beam search's step: each row takes on another's sequence, which is as long as its own."""
        sequences = [self.rows[source].fork().slots for source in sources.tolist()]
        for row, slots in zip(self.rows, sequences, strict=True):
            row.slots[: row.length] = slots
        self._listed = [0] * len(self.rows)

    def run(
        self,
        function: Callable[..., tuple[Tensor, ...]],
        modules: tuple[nn.Module, ...],
        variant: object,
        *inputs: Tensor,
    ) -> tuple[Tensor, ...]:
        """`function(*inputs)`, a pass through `modules`. One that is like an earlier one may be replayed."""
        rows, tokens = inputs[0].shape[:2]
        if (recording := self._recordings.get(key := (modules[0], tokens, variant))) is not None:
            return recording.replay(function, *inputs) if recording.is_complete else function(*inputs)
        if (
            rows * tokens > _MAX_REPLAYED_TOKENS
            or self.longest == tokens
            or (record := recording_for(inputs[0])) is None
        ):
            return function(*inputs)
        if modules not in self.pool.weights:
            self.pool.weights[modules] = replayable_weights(modules)
        if (weights := self.pool.weights[modules]) is None:
            return function(*inputs)
        pool = [part for parts in self.pool.layers.values() for part in parts]
        recording = self._recordings[key] = record(function, inputs, [*weights, *pool, *self._tensors])
        return recording.results()
