"""Moves cached tokens into and out of a pool: by way of transformers' caches, which are padded, or of named tensors."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor
from transformers.cache_utils import Cache, DynamicLayer, StaticLayer

from mla_moe.modeling.cache import GrowingLayer, layer_kinds
from mla_moe.modeling.paged import Pool, Row


def is_plain(cache: Cache) -> bool:
    """Whether it holds its tokens as they came: not quantised, offloaded or in a window."""
    return not cache.offloading and layer_kinds(cache) <= {DynamicLayer, GrowingLayer, StaticLayer}


def read(cache: Cache, real: Tensor, pool: Pool) -> list[Row]:
    """Copy the tokens where `real`, a [batch, cached tokens] mask, is true."""
    if (rows := len(cache.layers[0].keys)) != len(real):
        raise ValueError(f"The cache holds {rows} rows, but the input has {len(real)}.")
    counts = real.sum(1).tolist()
    slots = torch.from_numpy(pool.take(sum(counts)))
    for index, layer in enumerate(cache.layers):
        for part, held in zip(pool.parts(index, layer.keys, layer.values), (layer.keys, layer.values), strict=True):
            part[slots] = held[:, 0, : real.shape[1]][real].to(part)
    return [Row(own.numpy().copy(), len(own)) for own in slots.split(counts)]


def append(cache: Cache, real: Tensor, pool: Pool, rows: Sequence[Row]) -> None:
    """Give the cache each row's last tokens, laid out by `real`, a [batch, new tokens] mask."""
    slots = torch.zeros(real.shape, dtype=torch.int64, device="cpu")
    for own, places, row in zip(slots, real, rows, strict=True):
        own[places] = torch.from_numpy(row.slots[row.length - int(places.sum()) : row.length])
    for index in sorted(pool.layers):
        cache.update(*(part[slots].unsqueeze(1) for part in pool.layers.pop(index)), index)


def _named_parts(pool: Pool) -> dict[str, Tensor]:
    return {f"{index}.{place}": part for index, parts in pool.layers.items() for place, part in enumerate(parts)}


def copy_out(pool: Pool, slots: np.ndarray) -> dict[str, Tensor]:
    return {name: part[slots].cpu() for name, part in _named_parts(pool).items()}


def copy_in(pool: Pool, slots: np.ndarray, tensors: Mapping[str, Tensor]) -> None:
    """The reverse, for another pool of the same model, which must have run once."""
    for name, part in _named_parts(pool).items():
        shape, given = (len(slots), part.shape[1]), tensors.get(name)
        if given is None or given.shape != shape or given.dtype != part.dtype:
            found = "missing" if given is None else f"{tuple(given.shape)} in {given.dtype}"
            raise ValueError(f"The cache's part {name} should be {shape} in {part.dtype}, but is {found}.")
        part[slots] = given.to(part.device)
