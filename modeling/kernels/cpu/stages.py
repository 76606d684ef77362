"""Compiles the kernels. A kernel is a few stages, and a stage is a function whose tasks run in parallel.

A stage's arguments are packed into 64-bit words: a tensor as its pointer, rows, columns and stride. So one compiled
loop can run any sequence of stages, with no Python between them.
"""

import struct
import types as python_types
from collections.abc import Callable
from typing import Any, NamedTuple

import numba
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from torch import Tensor

from mla_moe.modeling.kernels.cpu.compiling import compile_cached
from mla_moe.modeling.kernels.cpu.emitter import I64, Emitter, lowered

ELEMENTS = {
    torch.float32: types.float32,
    torch.bfloat16: types.uint16,
    torch.float8_e4m3fn: types.int8,
    torch.int64: types.int64,
    torch.int32: types.int32,
    torch.uint8: types.uint8,
    torch.bool: types.uint8,
}
# Each kind of argument's Numba type, and its packing.
_KINDS: dict[Any, tuple[Any, str]] = {
    **{dtype: (types.Array(element, 2, "A"), "4q") for dtype, element in ELEMENTS.items()},
    int: (types.int64, "q"),
    bool: (types.int64, "q"),
    float: (types.float64, "d"),
    type(None): (types.none, ""),
}
HEADER_WORDS = 3  # the entry's address, the count of tasks, and the count of words in the whole call
HELPER_OPTIONS = {"error_model": "numpy", "no_cpython_wrapper": True, "no_cfunc_wrapper": True}


def helper(function: Callable[..., Any]) -> Any:
    """Compile a function that only compiled code calls. With no fast-math, sums keep their order."""
    return numba.njit(function, **HELPER_OPTIONS)


@intrinsic
def _unpacked(_: Any, words: Any) -> Any:
    def emit(e: Emitter, pointer: Any) -> list[Any]:
        builder, places = e.builder, iter(range(4 * len(words.dtype)))
        pointer = builder.bitcast(pointer, I64.as_pointer())

        def word() -> Any:
            return builder.load(builder.gep(pointer, [I64(next(places))]))

        def argument(kind: Any) -> Any:
            if isinstance(kind, types.Dummy):  # None is one too
                return e.context.get_dummy_value()
            if not isinstance(kind, types.Array):
                return builder.bitcast(word(), e.context.get_value_type(kind))
            data, shape, stride = builder.inttoptr(word(), pointer.type), [word(), word()], word()
            return e.matrix(kind, data, shape, builder.mul(stride, I64(kind.dtype.bitwidth // 8)))

        return [argument(kind) for kind in words.dtype]

    return lowered(words.dtype, [words], emit)


@intrinsic
def call_stage(_: Any, address: Any, first: Any, second: Any, matrices: Any) -> Any:
    """Call the compiled stage at `address` from inside another, with two integers in place of the task numbers."""

    def emit(e: Emitter, address: Any, first: Any, second: Any, values: Any) -> None:
        builder, words = e.builder, []
        for kind, value in zip(matrices, cgutils.unpack_tuple(builder, values), strict=True):
            matrix = e.context.make_array(kind)(e.context, builder, value)
            stride = builder.udiv(builder.extract_value(matrix.strides, 0), I64(kind.dtype.bitwidth // 8))
            words += [builder.ptrtoint(matrix.data, I64), *cgutils.unpack_tuple(builder, matrix.shape), stride]
        packed = cgutils.alloca_once_value(builder, cgutils.pack_array(builder, words))
        entry = builder.inttoptr(address, ir.FunctionType(I64, [I64, I64, packed.type]).as_pointer())
        with cgutils.if_unlikely(
            builder, builder.icmp_signed("==", builder.call(entry, [first, second, packed]), I64(0))
        ):
            e.context.call_conv.return_user_exc(builder, RuntimeError, ("A stage failed.",))

    return lowered(types.none, [types.int64, types.int64, types.int64, matrices], emit)


body: Any = None  # each stage's copy of `_entry` sees its own


def _entry(task: int, tasks: int, words: Any) -> int:
    body(task, tasks, *_unpacked(words))
    return 1  # an exception gives 0


class Call(NamedTuple):
    words: bytes
    tasks: int
    tensors: list[Tensor]


class Stage:
    """Wraps `function(task, tasks, *arguments)`. Calling it with `(tasks, *arguments)` gives a `Call` to launch.

    A tensor must be contiguous, or a matrix with contiguous rows. A Numba `Dummy` is a constant to compile for.
    """

    def __init__(self, function: Callable[..., None]) -> None:
        self.entry = python_types.FunctionType(_entry.__code__, globals() | {"body": helper(function)})
        self.entry.__qualname__ = function.__name__
        self.compiled: dict[tuple[Any, ...], tuple[Any, int, struct.Struct]] = {}

    def __call__(self, tasks: int, *arguments: Any) -> Call:
        kinds: list[Any] = []
        values, tensors = [], []
        for argument in arguments:
            if isinstance(argument, Tensor):
                columns = argument.shape[-1]
                stride = columns if argument.is_contiguous() else argument.stride(0)
                kinds.append(argument.dtype)
                values += [argument.data_ptr(), argument.numel() // (columns or 1), columns, stride]
                tensors.append(argument)
            elif isinstance(argument, types.Dummy):
                kinds.append(argument)
            else:
                kinds.append(type(argument))
                values += [] if argument is None else [argument]
        key = tuple(kinds)
        _, address, packing = self.compiled.get(key) or self._compile(key)
        return Call(packing.pack(address, tasks, HEADER_WORDS + len(values), *values), tasks, tensors)

    def address(self, *kinds: Any) -> int:
        """For `call_stage`: where the code is for these kinds of argument."""
        return (self.compiled.get(kinds) or self._compile(kinds))[1]

    def _compile(self, kinds: tuple[Any, ...]) -> tuple[Any, int, struct.Struct]:
        numba_types, formats = zip(
            *((kind, "") if isinstance(kind, types.Dummy) else _KINDS[kind] for kind in kinds), strict=True
        )
        signature = types.int64(types.int64, types.int64, types.CPointer(types.Tuple(numba_types)))
        entry = compile_cached(numba.cfunc, self.entry, signature)
        return self.compiled.setdefault(kinds, (entry, entry.address, struct.Struct("3q" + "".join(formats))))
