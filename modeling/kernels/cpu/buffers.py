"""Task-local matrices. Their rows start on cache lines, since a load across two lines costs twice as much."""

from typing import Any

import torch
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from mla_moe.modeling.kernels.cpu.emitter import HAS_BF16_DOT, I8, I64, Emitter, lowered
from mla_moe.modeling.kernels.cpu.stages import ELEMENTS

_LINE = 64


def _allocated(element: Any, arguments: list[Any], zeroed: bool) -> Any:
    result, size = types.Array(element, 2, "A"), I64(element.bitwidth // 8)

    def emit(e: Emitter, rows: Any, columns: Any, *_: Any) -> Any:
        builder = e.builder
        lines = builder.udiv(e.offset(builder.mul(columns, size), _LINE - 1), I64(_LINE))
        # An odd count of lines in long rows, or they would all fall in the same sets of the cache.
        lines = builder.select(builder.icmp_signed(">", lines, I64(8)), builder.or_(lines, I64(1)), lines)
        stride = builder.mul(lines, I64(_LINE))
        memory = e.context.nrt.meminfo_alloc_aligned(builder, builder.mul(rows, stride), _LINE)
        data = e.context.nrt.meminfo_data(builder, memory)
        if zeroed:
            cgutils.memset(builder, data, builder.mul(rows, stride), I8(0))
        return e.matrix(result, data, [rows, columns], stride, memory)

    return lowered(result, [types.int64, types.int64, *arguments], emit)


@intrinsic
def empty(_: Any, rows: Any, columns: Any) -> Any:
    return _allocated(types.float32, [], zeroed=False)


@intrinsic
def zeros(_: Any, rows: Any, columns: Any) -> Any:
    return _allocated(types.float32, [], zeroed=True)


@intrinsic
def empty_like(_: Any, rows: Any, columns: Any, like: Any) -> Any:
    return _allocated(like.dtype, [like], zeroed=False)


@intrinsic
def zeros_like(_: Any, rows: Any, columns: Any, like: Any) -> Any:
    return _allocated(like.dtype, [like], zeroed=True)


@intrinsic
def empty_operand(_: Any, rows: Any, columns: Any, like: Any) -> Any:
    """Room for values of `like`, in the type that the CPU multiplies: bf16 where it can, or else fp32."""
    return _allocated(like.dtype if HAS_BF16_DOT else types.float32, [like], zeroed=False)


def _viewed(matrix: Any, element: Any, *more: Any) -> Any:
    result = matrix.copy(dtype=element)

    def emit(e: Emitter, source: Any, *_: Any) -> Any:
        (rows, columns), builder = cgutils.unpack_tuple(e.builder, source.shape), e.builder
        columns = builder.udiv(builder.mul(columns, I64(matrix.dtype.bitwidth)), I64(element.bitwidth))
        viewed = e.matrix(
            result, source.data, [rows, columns], builder.extract_value(source.strides, 0), source.meminfo
        )
        e.context.nrt.incref(builder, result, viewed)
        return viewed

    return lowered(result, [matrix, *more], emit)


@intrinsic
def as_words(_: Any, matrix: Any) -> Any:
    """View `matrix` as 32-bit words: a bf16 matrix, of even width, becomes pairs."""
    return _viewed(matrix, types.uint32 if matrix.dtype == types.uint16 else matrix.dtype)


@intrinsic
def reinterpret(_: Any, matrix: Any, kind: Any) -> Any:
    """The same bytes, as elements of a NumPy type, of an `element`, or of another matrix."""
    return _viewed(matrix, kind.dtype, kind)


def element(dtype: torch.dtype) -> Any:
    """An argument that has a stage compiled for one type of element."""
    return types.NumberClass(ELEMENTS[dtype])
