"""The cache that decoding runs on: one pool of token slots, and for each row the list of its own.

So rows can differ in length, share a prompt's slots, drop rejected drafts, and leave the batch, all without a copy.
"""

import sys
from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from mla_moe.modeling import kernels
from mla_moe.modeling.cache.interface import Cached, CacheView
from mla_moe.modeling.kernels.backends import gpu_kernels
from mla_moe.modeling.kernels.metadata import AttentionMetadata
from mla_moe.modeling.kernels.transfers import staged, to_device

SLOTS_PER_ALLOCATION = 32  # a row takes at least this many slots at a time, so that its keys lie together
_SPARE = 256


def with_room(needed: int) -> int:
    return needed + max(_SPARE, needed // 4)


class SlotPool:
    """Each layer's cached tensors by name, each [slots, width]. The model must not change while it is used."""

    def __init__(self) -> None:
        self.capacity = self.taken = 0
        self.limit = sys.maxsize  # the capacity passes it only if more slots than that are in use
        # Set, it fixes the form of attention. The cheaper one depends on the other rows, and the two round differently.
        self.absorb: bool | None = None
        self.layers: dict[int, dict[str, Tensor]] = {}
        self.replayable_weights: dict[object, list[Tensor] | None] = {}  # of each kind of pass, found once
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
        tensors = self.all_tensors() if len(slots) else []
        index = {device: to_device(slots, device) for device in {tensor.device for tensor in tensors}}
        for tensor in tensors:
            tensor.index_fill_(0, index[tensor.device], 0)

    def _grow(self, needed: int) -> None:
        if needed > self.capacity:
            self.capacity = max(needed, min(with_room(needed), self.limit))
            for index, parts in self.layers.items():
                self.layers[index] = {name: self._room_for(part) for name, part in parts.items()}

    def tensors(self, layer_idx: int, like: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """A layer's tensors. The first call makes them, with the names, widths and dtypes of `like`."""
        if layer_idx not in self.layers:
            empties = {name: each.new_empty(0, each.shape[-1]) for name, each in like.items()}
            self.layers[layer_idx] = {name: self._room_for(empty) for name, empty in empties.items()}
        return self.layers[layer_idx]

    def all_tensors(self) -> list[Tensor]:
        return [tensor for tensors in self.layers.values() for tensor in tensors.values()]

    @torch.inference_mode(False)  # so that torch counts its own writes, which a replay would miss
    def _room_for(self, held: Tensor) -> Tensor:
        # Zeros: the reference attention gives unused slots a weight of zero, which would not cancel a stray NaN.
        return F.pad(held, (0, 0, 0, self.capacity - len(held)))


@dataclass(eq=False)
class SlotList:
    """The first `length` of `slots` hold a sequence. The others are the row's own, for its next tokens."""

    slots: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))
    length: int = 0
    adapter: int = 0  # in a model that mixes several, the number of the one that computes this sequence

    def fork(self) -> "SlotList":
        return SlotList(self.slots[: self.length].copy(), self.length, self.adapter)

    def grow(self, tokens: int, pool: SlotPool) -> None:
        self.length += tokens
        if (missing := self.length - len(self.slots)) > 0:
            self.slots = np.concatenate([self.slots, pool.take(max(SLOTS_PER_ALLOCATION, missing))])


class PagedCache:
    """Some rows of a pool, as a batch. Each forward pass appends its tokens to every row."""

    def __init__(self, pool: SlotPool, rows: Sequence[SlotList]) -> None:
        self.pool, self.rows = pool, list(rows)
        self.longest = 0  # of the rows in the current pass, with its tokens
        self._past = np.zeros(len(rows), np.int64)
        self._resize(0)

    def _resize(self, width: int) -> None:
        self._table = np.zeros((len(self.rows), width), np.int64)
        self._listed = [0] * len(self.rows)
        self.host_tables = torch.from_numpy(self._past), torch.from_numpy(self._table)
        self._on_gpu: _GpuTables | None = None
        self.recordings: dict[tuple[object, ...], Any] = {}  # of passes on these tables, by their shape
        self._capacity = self.pool.capacity

    def open(self, hidden: Tensor) -> CacheView:
        """Find slots for a pass's tokens."""
        tokens, listed_before = hidden.shape[1], list(self._listed)
        self._past[:] = lengths = [row.length for row in self.rows]
        self.longest = max(lengths) + tokens
        for row in self.rows:
            row.grow(tokens, self.pool)
        if hidden.is_cuda and gpu_kernels(hidden, "paged decoding") is None:
            return _GatheredView(self, tokens, hidden.device)
        if self.longest > self._table.shape[1] or self._capacity != self.pool.capacity:
            self._resize(with_room(self.longest))
        for index, row in enumerate(self.rows):
            if (listed := self._listed[index]) < row.length:
                self._listed[index] = end = min(len(row.slots), self._table.shape[1])
                self._table[index, listed:end] = row.slots[listed:end]
        if self._on_gpu is not None:
            self._on_gpu.update(slots_changed=self._listed != listed_before)
        elif gpu_kernels(hidden, "paged decoding") is not None:
            self._on_gpu = _GpuTables(*self.host_tables, hidden.device)
        past, slots = self.host_tables if self._on_gpu is None else (self._on_gpu.past, self._on_gpu.slots)
        return PagedView(AttentionMetadata(tokens, past, slots=slots), self)

    def reorder_cache(self, sources: Tensor) -> None:
        """Beam search's step: each row takes on another's sequence, which is as long as its own."""
        sequences = [self.rows[source].fork().slots for source in sources.tolist()]
        for row, slots in zip(self.rows, sequences, strict=True):
            row.slots[: row.length] = slots
        self._listed = [0] * len(self.rows)


class _RowsView(CacheView):
    is_kept = True

    def __init__(self, metadata: AttentionMetadata, cache: PagedCache) -> None:
        super().__init__(metadata)
        self.rows, self.absorb = cache.rows, cache.pool.absorb


class PagedView(_RowsView):
    def __init__(self, metadata: AttentionMetadata, cache: PagedCache) -> None:
        super().__init__(metadata, cache)
        self.cache, self.longest = cache, cache.longest

    def store(self, layer_idx: int, **new: Tensor) -> Cached:
        pool = self.cache.pool.tensors(layer_idx, new)
        return {
            name: kernels.store(pool[name], tensor, self.metadata.on(tensor.device)) for name, tensor in new.items()
        }

    def count_keys(self, cached: Cached) -> int:
        return self.longest

    def most_keys(self, cached: Cached) -> int:
        assert self.metadata.slots is not None
        return self.metadata.slots.shape[1]  # a recording lasts as long as the table


class _GatheredView(_RowsView):
    """For a GPU without the paged kernels: each layer's tokens are gathered into a batch that is padded on the left."""

    def __init__(self, cache: PagedCache, tokens: int, device: torch.device) -> None:
        table = np.full((len(cache.rows), cache.longest), -1)
        for own, row in zip(table, cache.rows, strict=True):
            own[-row.length :] = row.slots[: row.length]
        slots = to_device(table, device)
        real = slots >= 0 if table.min() < 0 else None
        super().__init__(AttentionMetadata(tokens, cache.longest - tokens, real), cache)
        self.pool = cache.pool
        self._slots = {device: slots.where(slots >= 0, slots[:, -1:])}  # padding repeats a token of the row's own
        self._lengths = to_device([[row.length] for row in cache.rows], device)

    def positions(self, device: torch.device) -> Tensor:
        return self._lengths + torch.arange(-self.metadata.queries, 0, device=device)

    def store(self, layer_idx: int, **new: Tensor) -> Cached:
        pool, cached = self.pool.tensors(layer_idx, new), {}
        for name, tensor in new.items():
            if tensor.device not in self._slots:
                self._slots[tensor.device] = next(iter(self._slots.values())).to(tensor.device)
            slots = self._slots[tensor.device]
            pool[name][slots[:, -self.metadata.queries :]] = tensor
            cached[name] = F.embedding(slots, pool[name]) if self.metadata.past else tensor
        return cached


class _GpuTables:
    """A paged cache's lengths and slots on a GPU, at addresses that a CUDA graph can hold."""

    def __init__(self, past: Tensor, slots: Tensor, device: torch.device) -> None:
        self._on_host = past, slots
        self.past, self.slots = past.to(device, copy=True), slots.to(device, copy=True)

    def update(self, slots_changed: bool) -> None:
        self.past.copy_(staged(self._on_host[0], self.past.device), non_blocking=True)
        if slots_changed:
            self.slots.copy_(staged(self._on_host[1], self.slots.device), non_blocking=True)
