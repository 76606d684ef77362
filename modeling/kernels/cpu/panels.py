"""The matmuls of a backward pass, whose sums run down the right operand's rows. It is copied a panel at a time."""

import numpy as np

from mla_moe.modeling.kernels.cpu import buffers, simd
from mla_moe.modeling.kernels.cpu.emitter import HAS_AVX512, LANES
from mla_moe.modeling.kernels.cpu.matmul import task_range
from mla_moe.modeling.kernels.cpu.stages import helper
from mla_moe.modeling.kernels.cpu.tiles import lane_tile, prefetch_row

# With its operands, a tile of this many rows and vectors fills 32 registers or 16.
_ROWS, _VECTORS = 6, 4 if HAS_AVX512 else 2
PANEL_COLUMNS = _VECTORS * LANES
DEPTH = 64  # the rows of a panel, which stays in the L1 cache

_tile, _transposed_tile = (lane_tile(_ROWS, _VECTORS, transposed) for transposed in (False, True))


@helper
def zero_sums(rows: int, columns: int) -> np.ndarray:
    """With room for the whole tiles of `add_product` and of `gemm`."""
    return buffers.zeros(rows + _ROWS, columns + PANEL_COLUMNS)


@helper
def _pack(source: np.ndarray, words: np.ndarray) -> None:
    """Copy as many columns as `words` has. bf16 is packed in pairs of rows."""
    for row in range(0, len(source), 2):
        for column in range(0, words.shape[1], LANES):
            first = second = simd.splat(0)
            if column < source.shape[1]:
                first = simd.load(source, row, column)
                if row + 1 < len(source):
                    second = simd.load(source, row + 1, column)
            simd.store_two_rows(words, row, column, first, second)


@helper
def add_product(left: np.ndarray, transposed: int, right: np.ndarray, sums: np.ndarray) -> None:
    """`sums += left @ right`, or `left.T @ right` where `left` is `transposed`. It fetches the rows after `right`."""
    rows = left.shape[1] if transposed else len(left)
    tiles, ones = -(-rows // _ROWS), buffers.empty(1, PANEL_COLUMNS)
    for column in range(0, PANEL_COLUMNS, LANES):
        simd.store(ones, 0, column, simd.splat(1))
    operand = buffers.empty_operand(0 if transposed else tiles * _ROWS, DEPTH, left)
    words, per_word = buffers.as_words(operand), 4 // operand.itemsize
    if transposed:
        words = buffers.empty_like(DEPTH // per_word, -(-tiles * _ROWS // LANES) * LANES, words)
    room = buffers.empty_like(DEPTH // per_word, PANEL_COLUMNS, words)
    for start in range(0, len(right), DEPTH):
        end = min(len(right), start + DEPTH)
        if transposed:
            _pack(left[start:end], words)
        for row in range(len(operand)):
            for column in range(0, end - start, LANES):
                simd.store(operand, row, column, simd.load(left, min(row, rows - 1), start + column))
        panel = room[: -(-(end - start) // per_word)]
        for column in range(0, right.shape[1], PANEL_COLUMNS):
            own, out = right[start:end, column : column + PANEL_COLUMNS], sums[:, column:]
            _pack(own, room)
            for tile in range(tiles):
                for row in range(*task_range(len(own), tile, tiles)):
                    prefetch_row(own, len(own) + row)
                if transposed:
                    _transposed_tile(words, tile * _ROWS, panel, ones, out)
                else:
                    _tile(words, tile * _ROWS, panel, ones, out)
