"""Vector registers as Numba values, so that a kernel can hold a tile of sums in registers.

A tile is a tuple of fp32 vectors. Arrays are two-dimensional and contiguous, of fp32 or of bf16 bits (uint16). Loads
and stores take a count of live columns, so no width needs to be a multiple of the vector's. LLVM maps the vectors onto
whatever the CPU has.
"""

from collections.abc import Callable, Sequence
from typing import Any

import llvmlite.binding
import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

_features = numba.config.CPU_FEATURES
_features = llvmlite.binding.get_host_cpu_features().flatten() if _features is None else _features
HAS_WIDE_REGISTERS = "+avx512f" in _features
LANES = 16 if HAS_WIDE_REGISTERS else 8

_F32, _I32, _I64 = ir.FloatType(), ir.IntType(32), ir.IntType(64)
_VECTOR = ir.VectorType(_F32, LANES)
_WORDS = ir.VectorType(_I32, LANES)
_BYTE_POINTER = ir.IntType(8).as_pointer()


class _Vector(types.Type):
    pass


@register_model(_Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, _VECTOR)


_vector = _Vector("Vector")


class _Emitter:
    """Writes LLVM instructions. It is all that the intrinsics below know of LLVM."""

    def __init__(self, context: Any, builder: Any) -> None:
        self.context, self.builder = context, builder

    def call(self, name: str, result: Any, *args: Any) -> Any:
        signature = ir.FunctionType(result, [arg.type for arg in args])
        return self.builder.call(cgutils.get_or_insert_function(self.builder.module, signature, name), args)

    def shuffle(self, first: Any, second: Any, lanes: Sequence[int]) -> Any:
        return self.builder.shuffle_vector(first, second, ir.VectorType(_I32, len(lanes))(list(lanes)))

    def splat(self, scalar: Any, lanes: int = LANES) -> Any:
        vector = self.builder.insert_element(ir.VectorType(scalar.type, lanes)(ir.Undefined), scalar, _I32(0))
        return self.shuffle(vector, vector, [0] * lanes)

    def offset(self, index: Any, by: int) -> Any:
        return self.builder.add(index, _I64(by))

    def clamped_row(self, matrix: Any, row: Any, by: int) -> Any:
        """Rows past the end repeat the last. Their sums are computed and never stored."""
        last = self.offset(self.builder.extract_value(matrix.shape, 0), -1)
        return self.call("llvm.smin.i64", _I64, self.offset(row, by), last)

    def address(self, matrix: Any, row: Any, column: Any, live: Any = None) -> Any:
        builder = self.builder
        rows, columns = cgutils.unpack_tuple(builder, matrix.shape)
        if self.context.enable_boundscheck and live is not None:
            with builder.if_then(builder.icmp_signed(">", live, _I64(0))):
                cgutils.do_boundscheck(self.context, builder, row, rows)
                cgutils.do_boundscheck(self.context, builder, column, columns)
                cgutils.do_boundscheck(self.context, builder, self.offset(builder.add(column, live), -1), columns)
        return builder.gep(matrix.data, [builder.add(builder.mul(row, columns), column)])

    def _masked(self, matrix: Any, row: Any, column: Any, live: Any, lanes: int) -> tuple[Any, Any, Any, str]:
        live = self.call("llvm.smin.i64", _I64, live, _I64(lanes))
        element = matrix.data.type.pointee
        stored = ir.VectorType(element, lanes)
        pointer = self.builder.bitcast(self.address(matrix, row, column, live), stored.as_pointer())
        lane_numbers = ir.VectorType(_I32, lanes)(list(range(lanes)))
        mask = self.builder.icmp_signed("<", lane_numbers, self.splat(self.builder.trunc(live, _I32), lanes))
        return stored, pointer, mask, f"v{lanes}{element.intrinsic_name}.p0"

    def load(self, matrix: Any, row: Any, column: Any, live: Any, lanes: int = LANES) -> Any:
        stored, pointer, mask, suffix = self._masked(matrix, row, column, live, lanes)
        loaded = self.call(f"llvm.masked.load.{suffix}", stored, pointer, _I32(1), mask, stored(None))
        if stored.element == _F32:
            return loaded
        # A bf16 is the upper half of an fp32.
        return self.builder.bitcast(self.builder.shl(self.builder.zext(loaded, _WORDS), _WORDS([16] * LANES)), _VECTOR)

    def add_into(self, matrix: Any, row: Any, column: Any, live: Any, vector: Any) -> None:
        lanes = vector.type.count
        total = self.builder.fadd(self.load(matrix, row, column, live, lanes), vector)
        _, pointer, mask, suffix = self._masked(matrix, row, column, live, lanes)
        self.call(f"llvm.masked.store.{suffix}", ir.VoidType(), total, pointer, _I32(1), mask)

    def live_if_row_exists(self, matrix: Any, row: Any, live: Any) -> Any:
        exists = self.builder.icmp_signed("<", row, self.builder.extract_value(matrix.shape, 0))
        return self.builder.select(exists, live, _I64(0))

    def lane_sums(self, vectors: list[Any]) -> Any:
        """Each of up to four vectors' sum, as one vector of four. Halving them together shares the shuffles."""
        vectors = vectors + [_VECTOR(None)] * (4 - len(vectors))
        span = LANES  # the lanes that each sum still takes
        while span > 1:
            pairs = zip(vectors[::2], vectors[1::2], strict=True) if len(vectors) > 1 else [vectors * 2]
            lanes = vectors[0].type.count * min(2, len(vectors))
            span //= 2
            low = [lane for lane in range(lanes) if lane // span % 2 == 0]
            high = [lane + span for lane in low]
            vectors = [self.builder.fadd(self.shuffle(a, b, low), self.shuffle(a, b, high)) for a, b in pairs]
        return vectors[0]


def _lower(result: Any, argument_types: Sequence[Any], emit: Callable[..., Any]) -> tuple[Any, Any]:
    """An intrinsic's signature and code. `emit` gets arrays as structures and tiles as lists."""

    def codegen(context: Any, builder: Any, signature: Any, values: Sequence[Any]) -> Any:
        def unpack(kind: Any, value: Any) -> Any:
            if isinstance(kind, types.Array):
                assert kind.ndim == 2 and kind.layout == "C", kind
                return context.make_array(kind)(context, builder, value)
            return cgutils.unpack_tuple(builder, value) if isinstance(kind, types.UniTuple) else value

        vectors = emit(_Emitter(context, builder), *map(unpack, signature.args, values))
        return context.get_dummy_value() if vectors is None else context.make_tuple(builder, result, vectors)

    return result(*argument_types), codegen


def _tile(size: int) -> Any:
    return types.UniTuple(_vector, size)


@intrinsic(prefer_literal=True)
def zeros(_: Any, size: Any) -> Any:
    return _lower(_tile(size.literal_value), [size], lambda *_: [_VECTOR(None)] * size.literal_value)


@intrinsic(prefer_literal=True)
def load_down(_: Any, matrix: Any, row: Any, column: Any, live: Any, size: Any) -> Any:
    """One vector from each of `size` rows."""

    def emit(e: _Emitter, matrix: Any, row: Any, column: Any, live: Any, _: Any) -> list[Any]:
        return [e.load(matrix, e.clamped_row(matrix, row, i), column, live) for i in range(size.literal_value)]

    return _lower(_tile(size.literal_value), [matrix, row, column, live, size], emit)


@intrinsic(prefer_literal=True)
def load_across(_: Any, matrix: Any, row: Any, column: Any, live: Any, size: Any) -> Any:
    """`size` consecutive vectors of one row."""

    def emit(e: _Emitter, matrix: Any, row: Any, column: Any, live: Any, _: Any) -> list[Any]:
        steps = range(0, size.literal_value * LANES, LANES)
        return [e.load(matrix, row, e.offset(column, step), e.offset(live, -step)) for step in steps]

    return _lower(_tile(size.literal_value), [matrix, row, column, live, size], emit)


@intrinsic(prefer_literal=True)
def splat_down(_: Any, matrix: Any, row: Any, column: Any, size: Any) -> Any:
    """One fp32 element from each of `size` rows, each filling a vector."""

    def emit(e: _Emitter, matrix: Any, row: Any, column: Any, _: Any) -> list[Any]:
        rows = (e.clamped_row(matrix, row, i) for i in range(size.literal_value))
        return [e.splat(e.builder.load(e.address(matrix, at, column, _I64(1)))) for at in rows]

    return _lower(_tile(size.literal_value), [matrix, row, column, size], emit)


@intrinsic(prefer_literal=True)
def prefetch_down(_: Any, matrix: Any, row: Any, column: Any, size: Any) -> Any:
    """Ask for the cache line at `column` of `size` rows. This reads nothing, so the rows need not exist."""

    def emit(e: _Emitter, matrix: Any, row: Any, column: Any, _: Any) -> None:
        for i in range(size.literal_value):
            pointer = e.builder.bitcast(e.address(matrix, e.offset(row, i), column), _BYTE_POINTER)
            e.call("llvm.prefetch.p0", ir.VoidType(), pointer, _I32(0), _I32(3), _I32(1))  # for reading, keep, data

    return _lower(types.none, [matrix, row, column, size], emit)


@intrinsic
def add_products(_: Any, sums: Any, left: Any, right: Any) -> Any:
    """`sums[i, j] + left[i] * right[j]`, with `sums` laid out row by row."""

    def emit(e: _Emitter, sums: list[Any], left: list[Any], right: list[Any]) -> list[Any]:
        pairs = ((a, b) for a in left for b in right)
        return [
            e.call(f"llvm.fmuladd.v{LANES}f32", _VECTOR, *pair, total) for pair, total in zip(pairs, sums, strict=True)
        ]

    return _lower(sums, [sums, left, right], emit)


@intrinsic(prefer_literal=True)
def add_lane_sums_into(_: Any, matrix: Any, row: Any, column: Any, live: Any, tile: Any, width: Any) -> Any:
    """Add each vector's sum to one element of an fp32 matrix. The tile has `width` columns, at most four."""

    def emit(e: _Emitter, matrix: Any, row: Any, column: Any, live: Any, tile: list[Any], _: Any) -> None:
        for i, start in enumerate(range(0, len(tile), width.literal_value)):
            at, sums = e.offset(row, i), e.lane_sums(tile[start : start + width.literal_value])
            e.add_into(matrix, at, column, e.live_if_row_exists(matrix, at, live), sums)

    return _lower(types.none, [matrix, row, column, live, tile, width], emit)


@intrinsic(prefer_literal=True)
def add_across_into(_: Any, matrix: Any, row: Any, column: Any, live: Any, tile: Any, width: Any) -> Any:
    """Add a tile that is `width` vectors wide to an fp32 matrix."""

    def emit(e: _Emitter, matrix: Any, row: Any, column: Any, live: Any, tile: list[Any], _: Any) -> None:
        for index, vector in enumerate(tile):
            at, step = e.offset(row, index // width.literal_value), index % width.literal_value * LANES
            e.add_into(
                matrix, at, e.offset(column, step), e.live_if_row_exists(matrix, at, e.offset(live, -step)), vector
            )

    return _lower(types.none, [matrix, row, column, live, tile, width], emit)
