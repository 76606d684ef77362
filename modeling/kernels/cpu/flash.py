"""Flash attention over a range of keys, with an online softmax, for both of MLA's forms.

Each query has one SIMD lane, so the softmax needs no reduction across lanes. Key blocks start at fixed positions, and
masked keys add exact zeros. So a query's result does not depend on the other queries.
"""

from typing import Any

import numpy as np

from mla_moe.modeling.kernels.cpu import buffers, simd
from mla_moe.modeling.kernels.cpu.emitter import HAS_AVX512, LANES
from mla_moe.modeling.kernels.cpu.stages import helper
from mla_moe.modeling.kernels.cpu.tiles import lane_tile, prefetch_row

KEY_BLOCK = 64
_SLOTS_AHEAD = 8
GROUP = 2 * LANES  # the queries that share a tile
WIDE_ROWS, _NARROW_ROWS = 8 if HAS_AVX512 else 4, 8
# Finite, so that a block with no visible key gives no NaN. A later visible key outweighs it.
MASKED = np.float32(-1e30)
_RESCALE, _MAXIMUM, _TOTAL, _POSITION, _STATE_ROWS = range(5)

wide_scores, _narrow_scores = lane_tile(WIDE_ROWS, 2, False), lane_tile(_NARROW_ROWS, 1, False)
_wide_values, _narrow_values = lane_tile(WIDE_ROWS, 2, True), lane_tile(_NARROW_ROWS, 1, True)


@helper
def _update_softmax(scores: np.ndarray, lane: int, scale: float, state: np.ndarray, weights: np.ndarray) -> None:
    before = maximum = simd.load(state, _MAXIMUM, lane)
    for key in range(KEY_BLOCK):
        score = simd.load(scores, key, lane)
        maximum = simd.where_less(maximum, score, score, maximum)
    scales, total = simd.splat(scale), simd.splat(0)
    for key in range(0, KEY_BLOCK, 2):
        first = simd.rounded(simd.exp((simd.load(scores, key, lane) - maximum) * scales), weights)
        second = simd.rounded(simd.exp((simd.load(scores, key + 1, lane) - maximum) * scales), weights)
        simd.store_two_rows(weights, key, lane, first, second)
        total += first + second
    rescale = simd.exp((before - maximum) * scales)
    simd.store(state, _RESCALE, lane, rescale)
    simd.store(state, _MAXIMUM, lane, maximum)
    simd.store(state, _TOTAL, lane, simd.load(state, _TOTAL, lane) * rescale + total)


@helper
def _apply_mask(scores: np.ndarray, lane: int, start: int, end: int, real: Any, row: int, state: np.ndarray) -> None:
    """Apply the causal and padding masks to a block of scores. A query always sees itself."""
    own, masked = simd.load(state, _POSITION, lane), simd.splat(MASKED)
    for index in range(KEY_BLOCK):
        key = simd.splat(start + index)
        score = simd.where_less(own, key, masked, simd.load(scores, index, lane))
        if real is not None:  # noqa: SIM102 (Numba drops the branch only when it stands alone)
            if start + index < end and not real[row, start + index]:
                score = simd.where_less(key, own, masked, score)
        simd.store(scores, index, lane, score)


@helper
def slot_of(slots: Any, row: int, first_slot: int, key: int, count: int) -> int:
    if slots is None:
        return first_slot + key
    if not (key < slots.shape[1] and 0 <= slots[row, key] < count):
        raise IndexError("A key has no slot in the cache.")
    return slots[row, key]


@helper
def _gather(
    sources: tuple[np.ndarray, ...],
    slots: Any,
    row: int,
    first_slot: int,
    start: int,
    end: int,
    keys: np.ndarray,
    values: np.ndarray,
) -> None:
    """Copy a block of keys, with their nope and rope parts joined, and its values. bf16 values are packed in pairs."""
    key_part, rope_part, value_part = sources
    nope_keys, rope_keys = keys[:, : key_part.shape[1]], keys[:, key_part.shape[1] :]
    for key in range(start, end, 2):
        first = slot_of(slots, row, first_slot, key, len(key_part))
        second = slot_of(slots, row, first_slot, min(key + 1, end - 1), len(key_part))
        for index, slot in ((key - start, first), (key + 1 - start, second)):
            for part in sources:
                prefetch_row(part, slot + _SLOTS_AHEAD)
            simd.copy_row(key_part, slot, nope_keys, index)
            simd.copy_row(rope_part, slot, rope_keys, index)
        for column in range(0, value_part.shape[1], LANES):
            both = simd.load(value_part, first, column), simd.load(value_part, second, column)
            simd.store_two_rows(values, key - start, column, *both)


@helper
def attend(
    queries: np.ndarray,
    positions: tuple[int, int, int],  # query i is at position `[0] + ([1] + i) // [2]`
    sources: tuple[np.ndarray, np.ndarray, np.ndarray],  # by slot: the keys' two parts, and the values
    slots: Any,  # a table of each key's slot, or None where those run on from `first_slot`
    real: Any,
    row: int,
    first_slot: int,
    key_range: tuple[int, int],
    scale: float,
    out: np.ndarray,
) -> np.ndarray:
    """Write each query's output to `out`. Returns two rows: the maximum scores, and the softmax denominators."""
    (lanes, width), value_width, (past, offset, repeats) = queries.shape, sources[2].shape[1], positions
    groups, value_rows = -(-lanes // GROUP), -(-value_width // LANES) * LANES
    padded_keys = buffers.zeros_like(KEY_BLOCK, width + width % 2, queries)
    keys, key_words = padded_keys[:, :width], buffers.as_words(padded_keys)
    depth = key_words.shape[1]
    values = buffers.zeros_like(KEY_BLOCK * queries.itemsize // 4, value_rows, key_words)
    weights, scores = buffers.empty_like(len(values), GROUP, key_words), buffers.empty(KEY_BLOCK, GROUP)
    # For each group, with a query in each column: the queries' words, their attended values, and their softmax.
    columns = buffers.zeros_like(groups * depth, GROUP, key_words)
    gathered = buffers.zeros(groups * value_rows, GROUP)
    states = buffers.zeros(groups * _STATE_ROWS, GROUP)

    for index in range(lanes):
        group, lane = divmod(index, GROUP)
        simd.copy_row(queries, index, keys, 0)
        for word in range(depth):
            columns[group * depth + word, lane] = key_words[0, word]
        states[group * _STATE_ROWS + _MAXIMUM, lane] = MASKED
        states[group * _STATE_ROWS + _POSITION, lane] = past + (offset + index) // repeats

    stop = min(key_range[1], past + (offset + lanes - 1) // repeats + 1)
    for start in range(key_range[0], stop, KEY_BLOCK):
        end = min(stop, start + KEY_BLOCK)
        _gather(sources, slots, row, first_slot, start, end, keys, values)
        for group in range(groups):
            live, state = min(GROUP, lanes - group * GROUP), states[group * _STATE_ROWS :]
            if state[_POSITION, live - 1] < start:
                continue
            own_columns, attended = columns[group * depth : (group + 1) * depth], gathered[group * value_rows :]
            if live > LANES:
                for key in range(0, end - start, WIDE_ROWS):
                    wide_scores(key_words, key, own_columns, None, scores)
            else:
                for key in range(0, end - start, _NARROW_ROWS):
                    _narrow_scores(key_words, key, own_columns, None, scores)
            for lane in range(0, live, LANES):
                if real is not None or state[_POSITION, 0] < start + KEY_BLOCK:
                    _apply_mask(scores, lane, start, end, real, row, state)
                _update_softmax(scores, lane, scale, state, weights)
            if live > LANES:
                for column in range(0, value_width, WIDE_ROWS):
                    _wide_values(values, column, weights, state, attended)
            else:
                for column in range(0, value_width, _NARROW_ROWS):
                    _narrow_values(values, column, weights, state, attended)

    statistics, line = buffers.empty(2, lanes), buffers.empty(1, value_width)
    for index in range(lanes):
        group, lane = divmod(index, GROUP)
        total = states[group * _STATE_ROWS + _TOTAL, lane]
        statistics[0, index], statistics[1, index] = states[group * _STATE_ROWS + _MAXIMUM, lane], total
        for column in range(value_width):
            line[0, column] = gathered[group * value_rows + column, lane]
        for column in range(0, value_width, LANES):
            simd.store(out, index, column, simd.load(line, 0, column) / simd.splat(total))
    return statistics
