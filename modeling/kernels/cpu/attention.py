"""MLA's two forms of attention: per head, and absorbed, where all heads and new tokens share one read of the cache.

The absorbed form is split-KV, as in flash decoding: tasks take separate splits of the keys, which are then merged.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from mla_moe.modeling.kernels.cpu import buffers, simd
from mla_moe.modeling.kernels.cpu.dequantizing import dequantization
from mla_moe.modeling.kernels.cpu.emitter import LANES
from mla_moe.modeling.kernels.cpu.flash import KEY_BLOCK, MASKED, attend
from mla_moe.modeling.kernels.cpu.matmul import ROW_BLOCK, gemm, sums_buffer, task_range, token_block
from mla_moe.modeling.kernels.cpu.operands import activations, is_plain, readable, task_count, weights
from mla_moe.modeling.kernels.cpu.stages import Stage, helper
from mla_moe.modeling.kernels.cpu.tape import launch, output, scratch
from mla_moe.modeling.kernels.cpu.tiles import prefetch_row, row_has_nan
from mla_moe.modeling.kernels.fp8 import BLOCK, BlockScaled
from mla_moe.modeling.kernels.metadata import AttentionMetadata
from mla_moe.modeling.kernels.weights import Weight

_TASK_QUERIES = 256


def _split_start(split: int) -> int:
    """The first key of a split. Splits double in length after every four, whatever the batch, so rounding is fixed."""
    return 2 * KEY_BLOCK * (((4 + split % 4) << (split // 4)) - 4)


_compiled_split_start = helper(_split_start)


@helper
def _past(pasts: Any, past: int, row: int) -> int:
    return past if pasts is None else max(0, pasts[0, row])


@Stage
def _attend_per_head(
    task: int,
    tasks: int,
    query: np.ndarray,  # [batch * queries, heads * (nope + rope)]
    expanded: np.ndarray,  # [batch * keys, heads * (nope + value width)]
    rope_key: np.ndarray,
    real: Any,
    pasts: Any,
    past: int,
    batch: int,
    heads: int,
    scale: float,
    out: np.ndarray,  # [batch * queries, heads * value width]
) -> None:
    queries, keys, blocks = len(query) // batch, len(expanded) // batch, tasks // (batch * heads)
    width, per_head, value_width = query.shape[1] // heads, expanded.shape[1] // heads, out.shape[1] // heads
    row, head = divmod(task // blocks, heads)
    first = (blocks - 1 - task % blocks) * _TASK_QUERIES  # the longest tasks first
    start, end = row * queries + first, row * queries + min(queries, first + _TASK_QUERIES)
    own = expanded[:, head * per_head : (head + 1) * per_head]
    attend(
        query[start:end, head * width : (head + 1) * width],
        (_past(pasts, past, row), first, np.int64(1)),
        (own[:, : per_head - value_width], rope_key, own[:, per_head - value_width :]),
        None,
        real,
        row,
        row * keys,
        (np.int64(0), keys),
        scale,
        out[start:end, head * value_width : (head + 1) * value_width],
    )


def _mask_args(metadata: AttentionMetadata, batch: int, keys: int) -> tuple[Tensor | None, Tensor | None, int] | None:
    """The padding mask, and the count of cached tokens, per row or for all rows. None if that cannot describe it."""
    real, past = None if metadata.real is None else metadata.real.contiguous(), metadata.past
    if metadata.documents is not None or metadata.custom is not None:
        return None
    if real is not None and not (readable(torch.bool, real) and real.shape == (batch, keys)):
        return None
    if isinstance(past, Tensor):
        return (real, past, 0) if readable(torch.int64, past) and past.shape == (batch,) else None
    return (real, None, past) if 0 <= past <= keys - metadata.queries else None


def attention(
    query: Tensor, expanded: Tensor, rope_key: Tensor, metadata: AttentionMetadata, scale: float, dropout: float
) -> Tensor | None:
    (batch, queries, heads, width), (rows, keys, rope) = query.shape, rope_key.shape
    value_width, mask = expanded.shape[-1] - (width - rope), _mask_args(metadata, batch, keys)
    operands = [activations(x, x.shape[-1]) for x in (query.flatten(2), expanded.flatten(2), rope_key)]
    if dropout or scale <= 0 or mask is None or any(x is None or x.dtype != query.dtype for x in operands):
        return None
    if rows != batch or expanded.shape[:3] != (batch, keys, heads) or rope > width or value_width < 1 or not keys:
        return None
    out = output((batch, queries, heads, value_width), query.dtype)
    tasks = batch * heads * -(-queries // _TASK_QUERIES)
    launch(_attend_per_head(tasks, *operands, *mask, batch, heads, float(scale), out.flatten(2)))
    return out


@Stage
def _absorb(
    task: int, tasks: int, query: np.ndarray, up: np.ndarray, scales: Any, heads: int, absorbed: np.ndarray
) -> None:
    """Fold each head's key projection into its queries. Rows are ordered by token, and then by head."""
    tokens, rank, per_head = len(query) // heads, up.shape[1], len(up) // heads
    nope = query.shape[1] - (absorbed.shape[1] - rank)
    for head in range(*task_range(heads, task, tasks)):
        sums, own = buffers.zeros(tokens, rank), buffers.empty(tokens, query.shape[1])
        for token in range(tokens):
            for column in range(0, nope, LANES):
                simd.store(own, token, column, simd.load(query, token * heads + head, column))
        for channel in range(nope):
            row = head * per_head + channel
            prefetch_row(up, row + 8)
            if scales is not None:
                for token in range(tokens if row_has_nan(up, row) else 0):
                    own[token, channel] = np.nan
            for column in range(0, rank, LANES):
                weight = simd.load(up, row, column)
                if scales is not None:
                    weight *= simd.splat(scales[row // BLOCK, column // BLOCK])
                for token in range(tokens):
                    simd.store(
                        sums, token, column, simd.load(sums, token, column) + simd.splat(own[token, channel]) * weight
                    )
        for token in range(tokens):
            for column in range(0, rank, LANES):
                simd.store(absorbed[:, :rank], token * heads + head, column, simd.load(sums, token, column))
            simd.copy_row(query[:, nope:], token * heads + head, absorbed[:, rank:], token * heads + head)


@Stage
def _attend_in_splits(
    task: int,
    tasks: int,
    absorbed: np.ndarray,
    latent: np.ndarray,
    rope_key: np.ndarray,
    slots: Any,
    row_step: int,
    keys: int,
    real: Any,
    pasts: Any,
    past: int,
    batch: int,
    heads: int,
    scale: float,
    partial: np.ndarray,  # [spans * lanes, rank + 2]: the attended latent, the maximum score, the softmax denominator
) -> None:
    lanes, rank, splits = len(absorbed) // batch, latent.shape[1], len(partial) // len(absorbed)
    blocks = tasks // (splits * batch)
    split, (row, block) = splits - 1 - task // (batch * blocks), divmod(task % (batch * blocks), blocks)
    first, cached = block * _TASK_QUERIES, _past(pasts, past, row)
    start, end = row * lanes + first, row * lanes + min(lanes, first + _TASK_QUERIES)
    if _compiled_split_start(split) > cached + (end - 1 - row * lanes) // heads:
        return
    own = partial[split * len(absorbed) + start :]
    limits = _compiled_split_start(split), min(keys, _compiled_split_start(split + 1))
    sources, positions = (latent, rope_key, latent), (cached, first, heads)
    statistics = attend(
        absorbed[start:end], positions, sources, slots, real, row, row * row_step, limits, scale, own[:, :rank]
    )
    for lane in range(end - start):
        own[lane, rank], own[lane, rank + 1] = statistics[0, lane], statistics[1, lane]


@helper
def _merge(partial: np.ndarray, position: int, scale: float, merged: np.ndarray, token: int) -> None:
    """Merge one query's splits, the rows of `partial`, up to its `position`, into row `token` of `merged`."""
    rank, splits, maximum, total = merged.shape[1], 0, MASKED, simd.splat(0)
    while splits < len(partial) and _compiled_split_start(splits) <= position:
        maximum, splits = max(maximum, partial[splits, rank]), splits + 1
    if maximum == MASKED:  # every score was minus infinity, so there is no softmax
        total = simd.splat(np.nan)
    sums = buffers.zeros(1, rank)
    for split in range(splits):
        weight = simd.splat(partial[split, rank + 1]) * simd.exp(simd.splat((partial[split, rank] - maximum) * scale))
        total += weight
        for column in range(0, rank, LANES):
            simd.store(sums, 0, column, simd.load(sums, 0, column) + weight * simd.load(partial, split, column))
    for column in range(0, rank, LANES):
        simd.store(merged, token, column, simd.load(sums, 0, column) / total)


@Stage
def _project_values(
    task: int,
    tasks: int,
    partial: np.ndarray,
    up: np.ndarray,
    scales: Any,
    pasts: Any,
    past: int,
    queries: int,
    heads: int,
    scale: float,
    out: np.ndarray,  # [tokens * heads, value width]
) -> None:
    tokens, value_width, per_head = len(out) // heads, out.shape[1], len(up) // heads
    block = token_block(tokens, up)
    merged, sums = buffers.empty_like(block, up.shape[1], out), sums_buffer(block)
    for head in range(*task_range(heads, task, tasks)):
        last = (head + 1) * per_head
        for start in range(0, tokens, block):
            own = merged[: min(block, tokens - start)]
            for token in range(start, start + len(own)):
                position = _past(pasts, past, token // queries) + token % queries
                _merge(partial[token * heads + head :: len(out)], position, scale, own, token - start)
            for row in range(last - value_width, last, ROW_BLOCK):
                end = min(last, row + ROW_BLOCK)
                gemm(own, up, scales, row, end, sums)
                target = out[start * heads + head :: heads, row - last + value_width : end - last + value_width]
                for token in range(len(own)):
                    for column in range(0, end - row, LANES):
                        simd.store(target, token, column, simd.load(sums, token, column))


def _by_slot(cached: Tensor, row_step: int) -> Tensor | None:
    """A [batch, keys, width] cache as one matrix, in which the rows of the batch are `row_step` slots apart."""
    batch, keys, width = cached.shape
    if cached.stride()[1:] != (width, 1) or (batch > 1 and cached.stride(0) != row_step * width):
        return None
    return cached.as_strided(((batch - 1) * row_step + keys, width), (width, 1))


def _cache_args(latent: Tensor, rope_key: Tensor, slots: Tensor | None, batch: int) -> tuple[Any, ...] | None:
    """The latents and rotary keys by slot, the slot table or else the rows' stride, and the most keys in a row."""
    if latent.shape[:-1] != rope_key.shape[:-1] or not latent.numel():
        return None
    if slots is not None:
        fits = latent.ndim == 2 and len(slots) == batch and readable(latent.dtype, latent, rope_key)
        return (latent, rope_key, slots, 0, slots.shape[1]) if fits and readable(torch.int64, slots) else None
    row_step = latent.stride(0) // latent.shape[2]
    parts = _by_slot(latent, row_step), _by_slot(rope_key, row_step)
    fits = len(latent) == batch and all(part is not None for part in parts)
    return (*parts, None, row_step, latent.shape[1]) if fits else None


def latent_attention(
    query: Tensor, latent: Tensor, rope_key: Tensor, up_projection: Weight, metadata: AttentionMetadata, scale: float
) -> Tensor | None:
    (batch, queries, heads, width), rank, rope, dtype = query.shape, latent.shape[-1], rope_key.shape[-1], query.dtype
    if not (query.numel() and is_plain(latent, dtype) and is_plain(rope_key, dtype) and rope <= width and scale > 0):
        return None
    per_head, dequantizing = up_projection.shape[0] // heads, []
    # Absorbing sums over the rows, and in these formats each row has its own scales.
    if not isinstance(up_projection, Tensor | BlockScaled):
        plain = scratch("up projection", (heads * per_head, rank), dtype)
        if (call := dequantization(up_projection, plain)) is None:
            return None
        dequantizing, up_projection = [call], plain
    rows, up = activations(query, width), weights(up_projection, dtype, (heads * per_head, rank))
    cached, value_width = _cache_args(latent, rope_key, metadata.slots, batch), per_head - (width - rope)
    if rows is None or up is None or cached is None or value_width < 1:
        return None
    if (mask := _mask_args(metadata, batch, cached[-1])) is None:
        return None
    splits, lanes, scale = 1, batch * queries * heads, float(scale)
    while _split_start(splits) < cached[-1]:
        splits += 1
    absorbed, out = scratch("absorbed", (lanes, rank + rope), dtype), output((*query.shape[:3], value_width), dtype)
    partial = scratch("partial", (splits * lanes, rank + 2), torch.float32)
    per_head_tasks = task_count(lanes * per_head * rank, heads)
    split_tasks = splits * batch * -(-queries * heads // _TASK_QUERIES)
    launch(
        *dequantizing,
        _absorb(per_head_tasks, rows, *up, heads, absorbed),
        _attend_in_splits(split_tasks, absorbed, *cached, *mask, batch, heads, scale, partial),
        _project_values(per_head_tasks, partial, *up, *mask[1:], queries, heads, scale, out),
    )
    return out
