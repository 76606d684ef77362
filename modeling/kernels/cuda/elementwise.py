"""Writes new tokens into a paged cache."""

import triton
import triton.language as tl
from torch import Tensor

from mla_moe.modeling.kernels.cuda.formats import readable
from mla_moe.modeling.kernels.metadata import AttentionMetadata


def has_slot_table(metadata: AttentionMetadata, x: Tensor) -> bool:
    """Whether a kernel on the device of `x` can read a slot table and a past for each of its rows."""
    tables = metadata.slots, metadata.past
    on_device = all(isinstance(each, Tensor) and each.device == x.device and len(each) == len(x) for each in tables)
    return on_device and all(each.stride(-1) == 1 for each in tables if isinstance(each, Tensor))


@triton.jit(do_not_specialize=["slots_stride"])
def _store(
    pool: tl.tensor,
    new: tl.tensor,
    slots: tl.tensor,
    past: tl.tensor,
    slots_stride: int,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    query, row, columns = tl.program_id(0), tl.program_id(1).to(tl.int64), tl.arange(0, BLOCK)
    slot = tl.load(slots + row * slots_stride + tl.load(past + row) + query)
    token = tl.load(new + (row * tl.num_programs(0) + query) * WIDTH + columns, columns < WIDTH)
    tl.store(pool + slot * WIDTH + columns, token, columns < WIDTH)


def store(pool: Tensor, new: Tensor, metadata: AttentionMetadata) -> Tensor | None:
    (batch, queries, width), slots = new.shape, metadata.slots
    if slots is None or not has_slot_table(metadata, new):
        return None
    new = new.contiguous()
    if pool.shape[1:] != (width,) or not readable(pool, pool, new):
        return None
    _store[queries, batch](pool, new, slots, metadata.past, slots.stride(0), width, triton.next_power_of_2(width))
    return pool
