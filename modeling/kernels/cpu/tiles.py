"""The two micro-kernels of all matmuls. Each keeps a tile of accumulators in registers, to reuse what it loads.

A sum adds its terms in the same order whatever the tile's size, which makes the results batch-invariant.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from mla_moe.modeling.kernels import int4
from mla_moe.modeling.kernels.cpu.emitter import (
    FLOATS,
    HAS_BF16_DOT,
    I8,
    I32,
    I64,
    LANES,
    WORDS,
    Emitter,
    constant,
    lowered,
    vector,
)
from mla_moe.modeling.kernels.fp8 import BLOCK

_STREAM_AHEAD_BYTES = 1024


class _Accumulators:
    def __init__(self, e: Emitter, start: list[Any]) -> None:
        self.e = e
        self.cells = [cgutils.alloca_once_value(e.builder, value) for value in start]

    def values(self) -> list[Any]:
        return [self.e.builder.load(cell) for cell in self.cells]

    def accumulate(self, left: list[Any], right: list[Any]) -> None:
        for cell, value in zip(self.cells, self.e.accumulate(self.values(), left, right), strict=True):
            self.e.builder.store(value, cell)

    def add_scaled(self, values: list[Any], factors: list[Any]) -> None:
        for cell, value, factor in zip(self.cells, values, factors, strict=True):
            self.e.builder.store(self.e.multiply_add(value, factor, self.e.builder.load(cell)), cell)


def _in_steps(e: Emitter, start: Any, stop: Any, step: int, exact: bool, body: Callable[[Any, bool], None]) -> None:
    """`body(at, whole)` for each step of a range. Unless the steps are known to be `exact`, the last may be short."""
    length = e.builder.and_(e.builder.sub(stop, start), I64(-step))
    with e.loop(length, step) as at:
        body(e.builder.add(start, at), True)
    if not exact:
        with e.builder.if_then(e.builder.icmp_signed("<", rest := e.builder.add(start, length), stop), likely=False):
            body(rest, False)


def rows_from(e: Emitter, matrix: Any, first: Any, count: int, apart: Any) -> list[Any]:
    """Rows past the end repeat the last."""
    last = e.offset(e.builder.extract_value(matrix.shape, 0), -1)
    rows = (e.builder.add(first, e.builder.mul(apart, I64(index))) for index in range(count))
    return [e.call("llvm.smin.i64", I64, row, last) for row in rows]


def prefetch(e: Emitter, matrix: Any, row: Any, column: Any) -> None:
    pointer = e.builder.bitcast(e.address(matrix, row, column, checked=0), I8.as_pointer())
    e.call("llvm.prefetch.p0", ir.VoidType(), pointer, I32(0), I32(3), I32(1))  # for reading, keep, data


@intrinsic
def prefetch_row(_: Any, matrix: Any, row: Any) -> Any:
    """Ask for a row's cache lines. This reads nothing, so the row need not exist."""

    def emit(e: Emitter, source: Any, row: Any) -> None:
        with e.loop(e.builder.extract_value(source.shape, 1), 512 // matrix.dtype.bitwidth) as column:
            prefetch(e, source, row, column)

    return lowered(types.none, [matrix, row], emit)


class _NanScan:
    """Looks for E4M3's NaN byte, which the conversions read as 480. Decoding it there took a sixth more time."""

    def __init__(self, e: Emitter) -> None:
        self.e, self.count = e, 4 * LANES
        self.cell = cgutils.alloca_once_value(e.builder, ir.VectorType(I8, self.count)(None))

    def read(self, matrix: Any, row: Any, column: Any, full: bool) -> None:
        e = self.e
        codes = e.builder.or_(e.read(matrix, row, column, self.count, full), e.splat(I8(0x80), self.count))
        e.builder.store(e.call(f"llvm.umax.v{self.count}i8", codes.type, codes, e.builder.load(self.cell)), self.cell)

    def found(self) -> Any:
        hits = self.e.builder.icmp_unsigned("==", self.e.builder.load(self.cell), self.e.splat(I8(0xFF), self.count))
        return self.e.call(f"llvm.vector.reduce.or.v{self.count}i1", ir.IntType(1), hits)


@intrinsic
def row_has_nan(_: Any, matrix: Any, row: Any) -> Any:
    """Whether a matrix is FP8, and this row holds a NaN."""

    def emit(e: Emitter, matrix: Any, row: Any) -> Any:
        if matrix.data.type.pointee != I8:
            return cgutils.false_bit
        scan, width = _NanScan(e), e.builder.extract_value(matrix.shape, 1)
        _in_steps(e, I64(0), width, scan.count, False, partial(scan.read, matrix, row))
        return scan.found()

    return lowered(types.boolean, [matrix, row], emit)


def _int4_scale(e: Emitter, scales: Any, row: Any, column: Any) -> Any:
    return e.to_fp32(e.splat(e.builder.load(e.address(scales, row, e.builder.udiv(column, I64(int4.GROUP))))))


def _int4_values(e: Emitter, words: Any, row: Any, column: Any, scale: Any) -> Any:
    builder, places = e.builder, [divmod(lane, int4.PER_WORD) for lane in range(LANES)]
    stored = e.read(words, row, builder.udiv(column, I64(int4.PER_WORD)), LANES // int4.PER_WORD, full=True)
    shifted = builder.lshr(e.shuffle(stored, stored, [word for word, _ in places]), WORDS([4 * at for _, at in places]))
    nibbles = builder.sitofp(builder.and_(shifted, constant(15)), FLOATS)
    return e.multiply_add(nibbles, scale, builder.fmul(scale, constant(-float(int4.ZERO))))


@intrinsic
def load_int4(_: Any, words: Any, scales: Any, row: Any, column: Any) -> Any:
    """A vector of an int4 matrix's weights. `column` is a multiple of its length."""

    def emit(e: Emitter, words: Any, scales: Any, row: Any, column: Any) -> Any:
        return _int4_values(e, words, row, column, _int4_scale(e, scales, row, column))

    return lowered(vector, [words, scales, types.int64, types.int64], emit)


def dot_tile(tokens: int, rows: int, streaming: bool) -> Callable[..., bool]:
    """`out[token + i, column + j] = x[token + i] . weight[row + j]`, for `tokens` values of i and `rows` of j.

    With few tokens, memory is the limit, and it is read fastest as several long streams. So in a `streaming` tile j
    goes in steps of `extra`. Otherwise j goes in steps of one, and row `extra` is fetched meanwhile. `out` is fp32,
    with room for the whole tile and for four columns. `scales` is None, or those of FP8 or int4. Returns whether its
    rows hold an FP8 NaN, which only a `streaming` tile looks for.
    """

    @intrinsic
    def tile(_: Any, x: Any, token: Any, weight: Any, scales: Any, row: Any, extra: Any, out: Any, column: Any) -> Any:
        is_fp8, is_int4 = weight.dtype == types.int8, weight.dtype == types.int32
        paired = x.dtype == types.uint16 and (HAS_BF16_DOT if is_fp8 else weight.dtype == types.uint16)
        step, ahead = 2 * LANES if paired else LANES, _STREAM_AHEAD_BYTES * 8 // weight.dtype.bitwidth

        def emit(e: Emitter, *args: Any) -> Any:
            (x, token, weight, scales, row, extra, out, column), builder = args, e.builder
            x_rows = rows_from(e, x, token, tokens, I64(1))
            weight_rows = rows_from(e, weight, row, rows, extra if streaming else I64(1))
            sums, scan = _Accumulators(e, [FLOATS(None)] * (tokens * rows)), _NanScan(e)

            def operands(matrix: Any, at_rows: list[Any], at: Any, full: bool) -> list[Any]:
                stored = (e.read(matrix, at_row, at, step, full) for at_row in at_rows)
                return [e.to_bf16_pairs(each) if paired else e.to_fp32(each) for each in stored]

            def fetch(at: Any) -> None:
                for place in [(own, e.offset(at, ahead)) for own in weight_rows] if streaming else [(extra, at)]:
                    prefetch(e, weight, *place)

            def add_int4_group(start: Any, _: bool) -> None:
                fetch(builder.udiv(start, I64(int4.PER_WORD)))
                factors = [(own, _int4_scale(e, scales, own, start)) for own in weight_rows]
                for at in (e.offset(start, by) for by in range(0, int4.GROUP, LANES)):
                    values = [_int4_values(e, weight, own, at, factor) for own, factor in factors]
                    sums.accumulate(operands(x, x_rows, at, True), values)

            def add(sums: _Accumulators, at: Any, full: bool) -> None:
                fetch(at)
                sums.accumulate(operands(x, x_rows, at, full), operands(weight, weight_rows, at, full))

            def add_block(at: Any, full: bool) -> None:
                """Accumulate one FP8 block, and then apply its scale once."""
                block = _Accumulators(e, [FLOATS(None)] * (tokens * rows))
                stop = e.offset(at, BLOCK) if full else width
                _in_steps(e, at, stop, step, full, partial(add, block))
                for own in weight_rows if streaming else ():
                    _in_steps(e, at, stop, scan.count, full, partial(scan.read, weight, own))
                places = (e.address(scales, *(builder.udiv(i, I64(BLOCK)) for i in (own, at))) for own in weight_rows)
                sums.add_scaled(block.values(), [e.splat(builder.load(place)) for place in places] * tokens)

            width = builder.extract_value(weight.shape, 1)
            if is_int4:
                _in_steps(e, I64(0), builder.mul(width, I64(int4.PER_WORD)), int4.GROUP, True, add_int4_group)
            elif is_fp8:
                _in_steps(e, I64(0), width, BLOCK, False, add_block)
            else:
                _in_steps(e, I64(0), width, step, False, partial(add, sums))
            totals = sums.values()
            for index in range(tokens):
                own, out_row = e.lane_sums(totals[index * rows : (index + 1) * rows]), e.offset(token, index)
                if not streaming:
                    e.write(out, out_row, column, own, full=True)
                for lane in range(rows if streaming else 0):
                    target = e.address(out, out_row, builder.add(column, builder.mul(extra, I64(lane))))
                    builder.store(builder.extract_element(own, I32(lane)), target)
            return scan.found()

        return lowered(types.boolean, [x, token, weight, scales, row, extra, out, column], emit)

    return tile


def lane_tile(rows: int, vectors: int, transposed: bool) -> Callable[..., None]:
    """`out[row + i] = out[row + i] * kept[0] + sum_k x[row + i, k] * right[k]`, for `rows` rows of `vectors` vectors.

    `x`, which is stored `transposed` or not, and `right` hold words: fp32, or pairs along k. Where `alpha` is None,
    `out` is overwritten.
    """

    @intrinsic
    def tile(_: Any, x: Any, row: Any, right: Any, alpha: Any, out: Any) -> Any:
        adding = alpha != types.none

        def emit(e: Emitter, x: Any, row: Any, right: Any, alpha: Any, out: Any) -> None:
            builder, columns = e.builder, [I64(index * LANES) for index in range(vectors)]
            at_rows = [e.offset(row, index) for index in range(rows)]
            places = [(at_row, column) for at_row in at_rows for column in columns]

            def start(at_row: Any, column: Any) -> Any:
                if not adding:
                    return FLOATS(None)
                return builder.fmul(
                    e.read(out, at_row, column, LANES, True), e.read(alpha, I64(0), column, LANES, True)
                )

            sums = _Accumulators(e, [start(*place) for place in places])
            with e.loop(builder.extract_value(right.shape, 0), 1) as k:
                words = (e.address(x, k, at_row) if transposed else e.address(x, at_row, k) for at_row in at_rows)
                left = [e.splat(builder.load(word)) for word in words]
                sums.accumulate(left, [e.read(right, k, column, LANES, full=True) for column in columns])
            for place, values in zip(places, sums.values(), strict=True):
                e.write(out, *place, values, full=True)

        return lowered(types.none, [x, row, right, alpha, out], emit)

    return tile
