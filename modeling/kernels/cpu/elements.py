"""Single values and whole arrays inside kernels: viewing a tensor's memory, bf16 conversion, and exp."""

from typing import Any

import numba
import numpy as np
from numba import types
from numba.extending import intrinsic

from mla_moe.modeling.kernels.cpu.runtime import helper

F32 = np.float32


@intrinsic
def _pointer(_: Any, address: Any, like: Any) -> Any:
    pointer = types.CPointer(types.unliteral(like))
    return pointer(types.int64, like), lambda context, builder, _, args: builder.inttoptr(
        args[0], context.get_value_type(pointer)
    )


@intrinsic
def _from_bits(_: Any, bits: Any) -> Any:
    return types.float32(types.int32), lambda context, builder, _, args: builder.bitcast(
        args[0], context.get_value_type(types.float32)
    )


@intrinsic
def _to_bits(_: Any, value: Any) -> Any:
    return types.int32(types.float32), lambda context, builder, _, args: builder.bitcast(
        args[0], context.get_value_type(types.int32)
    )


@helper
def matrix_at(address: int, rows: int, columns: int, like: Any) -> np.ndarray:
    return numba.carray(_pointer(address, like), (rows, columns))


@helper
def widen(stored: Any) -> np.float32:
    if isinstance(stored, np.uint16):
        return _from_bits(np.int32(stored) << 16)
    return F32(stored)


@helper
def narrow(value: np.float32, like: Any) -> Any:
    """Round to the stored type. bf16 rounds to the nearest, ties to even."""
    if isinstance(like, np.uint16):
        bits = _to_bits(value)
        return np.uint16((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16 if value == value else 0x7FC0)
    return value


@helper
def empty(rows: int, columns: int) -> np.ndarray:
    return np.empty((rows, columns), F32)


@helper
def filled(rows: int, columns: int, value: float) -> np.ndarray:
    matrix = empty(rows, columns)
    fill(matrix, value)
    return matrix


@helper
def fill(matrix: np.ndarray, value: float) -> None:
    for row in range(matrix.shape[0]):
        for column in range(matrix.shape[1]):
            matrix[row, column] = value


@helper
def read(address: int, rows: int, columns: int, like: Any) -> np.ndarray:
    """An fp32 copy of a tensor."""
    stored, matrix = matrix_at(address, rows, columns, like), empty(rows, columns)
    for row in range(rows):
        for column in range(columns):
            matrix[row, column] = widen(stored[row, column])
    return matrix


@helper
def write(matrix: np.ndarray, address: int, like: Any) -> None:
    stored = matrix_at(address, matrix.shape[0], matrix.shape[1], like)
    for row in range(matrix.shape[0]):
        for column in range(matrix.shape[1]):
            stored[row, column] = narrow(matrix[row, column], like)


@numba.njit(fastmath={"contract"}, forceinline=True, no_cpython_wrapper=True, no_cfunc_wrapper=True)
def exp(x: np.float32) -> np.float32:
    """e**x to about an fp32 rounding, in arithmetic that vectorises, which libm's does not. Exactly 0 below -87."""
    bounded = F32(88) if x > F32(88) else x
    power = np.floor(bounded * F32(1.442695041) + F32(0.5))
    rest = bounded - power * F32(0.693359375) + power * F32(2.12194440e-4)  # ln 2, in two parts
    series = F32(1 / 120) + rest * (F32(1 / 720) + rest * F32(1 / 5040))
    series = F32(1) + rest * (F32(1) + rest * (F32(1 / 2) + rest * (F32(1 / 6) + rest * (F32(1 / 24) + rest * series))))
    # Adding 1.5 * 2**23 leaves the integer in the low bits, with no conversion that a NaN would make undefined.
    scale = _from_bits((_to_bits(power + F32(12582912)) + 127) << 23)
    return F32(0) if x < F32(-87) else series * scale


@helper
def sigmoid(x: np.float32) -> np.float32:
    return F32(1) / (F32(1) + exp(-x))
