"""The two matrix products that every kernel is made of. Both add into fp32, from a matrix of fp32 or bf16.

Each keeps a tile of sums in registers, so that several tokens share one reading and one widening of the matrix.
"""

from typing import Any

import numpy as np
from numba import prange

from mla_moe.modeling.kernels.cpu import simd
from mla_moe.modeling.kernels.cpu.elements import filled
from mla_moe.modeling.kernels.cpu.runtime import helper, threaded_helper
from mla_moe.modeling.kernels.cpu.simd import LANES

# A tile is up to four tokens by this many vectors: with its operands, it fills 32 registers or 16.
WIDTH = 4 if simd.HAS_WIDE_REGISTERS else 3
_PREFETCH_BYTES = 4096
_TOKEN_BLOCK_BYTES = 256 * 1024  # stays in the L2 cache while the weights stream past


def _dot_tile(tokens: int) -> Any:
    size = tokens * WIDTH

    @helper
    def tile(x: np.ndarray, matrix: np.ndarray, out: np.ndarray, token: int, row: int, live: int, ahead: int) -> None:
        columns = matrix.shape[1]
        whole = columns - columns % LANES
        sums = simd.zeros(size)
        for column in range(0, whole, LANES):
            simd.prefetch_down(matrix, row + ahead, column, WIDTH)
            rows = simd.load_down(matrix, row, column, LANES, WIDTH)
            sums = simd.add_products(sums, simd.load_down(x, token, column, LANES, tokens), rows)
        if whole < columns:
            rows = simd.load_down(matrix, row, whole, columns - whole, WIDTH)
            sums = simd.add_products(sums, simd.load_down(x, token, whole, columns - whole, tokens), rows)
        simd.add_lane_sums_into(out, token, row, live, sums, WIDTH)

    return tile


def _mix_tile(tokens: int) -> Any:
    size = tokens * WIDTH

    @helper
    def tile(x: np.ndarray, matrix: np.ndarray, out: np.ndarray, token: int, column: int) -> None:
        live = matrix.shape[1] - column
        sums = simd.zeros(size)
        if live >= WIDTH * LANES:  # a constant count lets the compiler drop the masks
            for row in range(matrix.shape[0]):
                values = simd.load_across(matrix, row, column, WIDTH * LANES, WIDTH)
                sums = simd.add_products(sums, simd.splat_down(x, token, row, tokens), values)
        else:
            for row in range(matrix.shape[0]):
                values = simd.load_across(matrix, row, column, live, WIDTH)
                sums = simd.add_products(sums, simd.splat_down(x, token, row, tokens), values)
        simd.add_across_into(out, token, column, live, sums, WIDTH)

    return tile


_dot_one, _dot_two, _dot_four = _dot_tile(1), _dot_tile(2), _dot_tile(4)
_mix_one, _mix_four = _mix_tile(1), _mix_tile(4)


@helper
def add_dots(x: np.ndarray, matrix: np.ndarray, out: np.ndarray, first: int, last: int) -> None:
    """`out[:, first:last] += x @ matrix[first:last].T`"""
    tokens, columns = x.shape
    ahead = max(WIDTH, _PREFETCH_BYTES // max(1, columns * matrix.itemsize))
    block = max(4, _TOKEN_BLOCK_BYTES // max(1, columns * x.itemsize) // 4 * 4)
    for block_start in range(0, tokens, block):
        for row in range(first, last, WIDTH):
            live = min(WIDTH, last - row)
            for token in range(block_start, min(tokens, block_start + block), 4):
                if tokens - token == 1:
                    _dot_one(x, matrix, out, token, row, live, ahead)
                elif tokens - token == 2:
                    _dot_two(x, matrix, out, token, row, live, ahead)
                else:
                    _dot_four(x, matrix, out, token, row, live, ahead)


@helper
def add_mix(x: np.ndarray, matrix: np.ndarray, out: np.ndarray) -> None:
    """`out += x[:, :len(matrix)] @ matrix`"""
    tokens = x.shape[0]
    for column in range(0, matrix.shape[1], WIDTH * LANES):
        for token in range(0, tokens, 4):
            if tokens - token == 1:
                _mix_one(x, matrix, out, token, column)
            else:
                _mix_four(x, matrix, out, token, column)


@helper
def share(total: int, part: int, parts: int) -> tuple[int, int]:
    """One thread's range of `total` items."""
    return total * part // parts, total * (part + 1) // parts


@threaded_helper
def project(x: np.ndarray, weight: np.ndarray, threads: int) -> np.ndarray:
    """`x @ weight.T`, with the weight's rows divided among the threads."""
    out = filled(x.shape[0], weight.shape[0], 0.0)
    for part in prange(threads):
        first, last = share(weight.shape[0], np.int64(part), threads)
        add_dots(x, weight, out, first, last)
    return out
