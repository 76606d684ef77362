"""The lightning indexer, and attention over the keys that it chose.

The choice is a slot table with a row for each query, which the dense kernel reads as it reads a paged cache's. Up to
`count` keys, sparse attention therefore gives the dense kernel's very bits.
"""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mla_moe.modeling.kernels.cpu import buffers, simd
from mla_moe.modeling.kernels.cpu.attention import latent_attention, mask_args, past_of
from mla_moe.modeling.kernels.cpu.dense import rotate_row
from mla_moe.modeling.kernels.cpu.emitter import LANES
from mla_moe.modeling.kernels.cpu.flash import GROUP, WIDE_ROWS, slot_of, wide_scores
from mla_moe.modeling.kernels.cpu.matmul import task_range
from mla_moe.modeling.kernels.cpu.operands import activations, readable, task_count
from mla_moe.modeling.kernels.cpu.stages import Stage, helper
from mla_moe.modeling.kernels.cpu.tape import launch, output, scratch
from mla_moe.modeling.kernels.cpu.tiles import prefetch_row
from mla_moe.modeling.kernels.indexer import TILE, Selection
from mla_moe.modeling.kernels.metadata import AttentionMetadata
from mla_moe.modeling.kernels.sparse import tiles
from mla_moe.modeling.kernels.weights import Weight

_TASK_KEYS = 2048
_DIGIT = 11  # bits. Three digits hold a score's rank.


@Stage
def _normalize(
    task: int, tasks: int, x: np.ndarray, weight: np.ndarray, bias: np.ndarray, eps: float, out: np.ndarray
) -> None:
    width = x.shape[1]
    centered = buffers.empty(1, width)
    for token in range(*task_range(len(x), task, tasks)):
        sums = squares = simd.splat(0)
        for column in range(0, width, LANES):
            sums += simd.load(x, token, column)
        mean = simd.splat(simd.total(sums) / width)
        for column in range(0, width, LANES):
            simd.store(centered, 0, column, simd.load(x, token, column) - mean)
            squares += simd.load(centered, 0, column) * simd.load(centered, 0, column)
        scale = simd.splat(1 / math.sqrt(simd.total(squares) / width + eps))
        for column in range(0, width, LANES):
            normed = simd.load(centered, 0, column) * scale
            simd.store(out, token, column, normed * simd.load(weight, 0, column) + simd.load(bias, 0, column))


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor | None:
    rows = activations(x, width := weight.numel())
    if rows is None or not (weight.shape == bias.shape == (width,) and readable(x.dtype, weight, bias)):
        return None
    out = output(x.shape, x.dtype)
    launch(_normalize(task_count(x.numel(), x.numel() // width), rows, weight, bias, float(eps), out))
    return out


@Stage
def _rotate_leading(
    task: int, tasks: int, x: np.ndarray, angles: np.ndarray, heads: int, interleaved: int, out: np.ndarray
) -> None:
    rope = angles.shape[1]
    for row in range(*task_range(len(x), task, tasks)):
        simd.copy_row(x, row, out, row)
        rotate_row(x[:, :rope], row, angles, row // heads % len(angles), interleaved, out[:, :rope])


def rotate_leading(x: Tensor, rotation: Tensor, interleaved: bool) -> Tensor | None:
    (batch, tokens, heads, width), rows = x.shape, activations(x, x.shape[-1])
    if rows is None or not readable(torch.float32, rotation) or rotation.shape[2] > width:
        return None
    if rotation.shape[:2] not in ((1, tokens), (batch, tokens)):
        return None
    out = output(x.shape, x.dtype)
    launch(_rotate_leading(task_count(4 * x.numel(), batch * tokens), rows, rotation, heads, interleaved, out))
    return out


@Stage
def _score(
    task: int,
    tasks: int,
    query: np.ndarray,  # [batch * queries * heads, width]
    key: np.ndarray,  # [slots, width]
    weights: np.ndarray,  # [batch * queries, heads]
    slots: Any,
    pasts: Any,
    past: int,
    queries: int,
    first: int,  # the tile's first token
    count: int,
    scores: np.ndarray,  # [the tile's tokens, keys]
) -> None:
    """A task has one token and a range of its keys. Each head has a SIMD lane."""
    (split, own), heads, width = divmod(task, len(scores)), weights.shape[1], key.shape[1]
    token, start = first + own, split * _TASK_KEYS
    row = token // queries
    seen = min(scores.shape[1], past_of(pasts, past, row) + token % queries + 1)
    if seen <= max(count, start):
        return
    padded = buffers.zeros_like(WIDE_ROWS, width + width % 2, query)
    block, words, groups = padded[:, :width], buffers.as_words(padded), -(-heads // GROUP)
    depth, zero = words.shape[1], simd.splat(0)
    columns, products = buffers.zeros_like(groups * depth, GROUP, words), buffers.empty(groups * WIDE_ROWS, GROUP)
    for head in range(heads):
        simd.copy_row(query, token * heads + head, block, 0)
        for word in range(depth):
            columns[head // GROUP * depth + word, head % GROUP] = words[0, word]
    stop = min(seen, start + _TASK_KEYS)
    for at in range(start, stop, WIDE_ROWS):
        live = min(WIDE_ROWS, stop - at)
        for index in range(live):
            slot = slot_of(slots, row, row * scores.shape[1], at + index, len(key))
            prefetch_row(key, slot + 2 * WIDE_ROWS)
            simd.copy_row(key, slot, block, index)
        for group in range(groups):
            wide_scores(words, 0, columns[group * depth : (group + 1) * depth], None, products[group * WIDE_ROWS :])
        for index in range(live):
            sums = zero
            for head in range(0, heads, LANES):
                product = simd.load(products, head // GROUP * WIDE_ROWS + index, head % GROUP)
                sums += simd.load(weights, token, head) * simd.where_less(product, zero, zero, product)
            score = simd.total(sums)
            scores[own, at + index] = np.inf if math.isnan(score) else score  # so that attention meets it


@helper
def _rank(bits: int) -> int:
    """From a float's bits, an integer from 0 to 2**32 that sorts as the float does."""
    return 2**31 + bits if bits >= 0 else -1 - bits


@helper
def _is_visible(real: Any, row: int, key: int, own: int) -> bool:
    return True if real is None else key == own or real[row, key] != 0


@helper
def _threshold(bits: np.ndarray, real: Any, row: int, own: int, count: int) -> tuple[int, int]:
    """Radix selection: the least rank among the `count` best keys, and how many of those have it."""
    histogram, prefix = buffers.empty_like(1, 2**_DIGIT, bits), 0
    for shift in range(2 * _DIGIT, -1, -_DIGIT):
        for digit in range(2**_DIGIT):
            histogram[0, digit] = 0
        for key in range(own + 1):
            rank = _rank(bits[0, key]) >> shift
            if rank >> _DIGIT == prefix and _is_visible(real, row, key, own):
                histogram[0, rank & (2**_DIGIT - 1)] += 1
        digit = 2**_DIGIT - 1
        while digit and histogram[0, digit] < count:
            count, digit = count - histogram[0, digit], digit - 1
        prefix = prefix << _DIGIT | digit
    return prefix, count


@Stage
def _select(
    task: int,
    tasks: int,
    bits: np.ndarray,  # of the scores
    slots: Any,
    cached: int,
    real: Any,
    pasts: Any,
    past: int,
    queries: int,
    first: int,
    chosen: np.ndarray,  # [batch * queries, count]
    last: np.ndarray,  # [batch, queries]
) -> None:
    """A task has one token."""
    token, count, keys, taken = first + task, chosen.shape[1], bits.shape[1], 0
    row = token // queries
    own = min(keys - 1, past_of(pasts, past, row) + token % queries)
    least, ties = _threshold(bits[task:], real, row, own, count) if own >= count else (-1, 0)
    for key in range(own + 1):
        rank = _rank(bits[task, key])
        if (rank > least or (rank == least and ties > 0)) and _is_visible(real, row, key, own):
            chosen[token, taken] = slot_of(slots, row, row * keys, key, cached)
            taken, ties = taken + 1, ties - (rank == least)
    last[row, token % queries] = taken - 1
    for index in range(taken, count):
        chosen[token, index] = chosen[token, 0]


def top_keys(query: Tensor, key: Tensor, weights: Tensor, metadata: AttentionMetadata, count: int) -> Selection | None:
    (batch, queries, heads, width), slots = query.shape, metadata.slots
    operands: list[Any] = [activations(query, width), activations(key, width), activations(weights, heads)]
    if any(x is None or x.dtype != query.dtype for x in operands) or weights.shape != query.shape[:3] or count < 1:
        return None
    if not (key.ndim == 3 if slots is None else key.ndim == 2 and readable(torch.int64, slots)):
        return None
    rows, keys = (key if slots is None else slots).shape[:2]
    if rows != batch or not keys or (mask := mask_args(metadata, batch, keys)) is None:
        return None
    selection = Selection(output((batch, queries, count), torch.int64), output((batch, queries), torch.int64))
    buffer = scratch("index scores", (min(TILE, batch * queries), keys), torch.float32)
    for first in range(0, batch * queries, TILE):
        scores, place = buffer[: batch * queries - first], (queries, first)
        launch(
            _score(len(scores) * -(-keys // _TASK_KEYS), *operands, slots, *mask[1:], *place, count, scores),
            _select(len(scores), scores.view(torch.int32), slots, key.numel() // width, *mask, *place, *selection),
        )
    return selection


def sparse_latent_attention(
    query: Tensor, latent: Tensor, rope_key: Tensor, up_projection: Weight, selection: Selection, scale: float
) -> Tensor | None:
    cached, outs = (latent.contiguous(), rope_key.contiguous()), []
    for own, slots, last in tiles(query, *selection):
        out = latent_attention(own[:, None], *cached, up_projection, AttentionMetadata(1, last, slots=slots), scale)
        if out is None:
            return None
        outs.append(out)
    return (outs[0] if len(outs) == 1 else torch.cat(outs)).view(*query.shape[:3], -1)
