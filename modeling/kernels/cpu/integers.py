"""Activations quantized to 8 bits, and the integer dot products that multiply them by a weight's codes.

A quantized row is a row of int32. Every 32 activations have their own scale, as in llama.cpp's Q8_1.
"""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from mla_moe.modeling.kernels.cpu.emitter import (
    CPU_FEATURES,
    F32,
    HAS_AVX512,
    I8,
    I16,
    I32,
    I64,
    LANES,
    WORDS,
    Emitter,
    lowered,
)

GROUP = 32
# A group's words: eight of codes, the scale, the negated sum of its values, and then the offsets.
SCALE, NEGATED_SUM = 8, 9
# What a weight's zero point takes from the sum over a range of the group. By zero point, and the range's start and end.
OFFSETS = {
    key: 10 + index for index, key in enumerate([(8, 0, 32), (16, 0, 32), (128, 0, 32), (32, 0, 16), (32, 16, 32)])
}
GROUP_WORDS = 10 + len(OFFSETS)

BYTES, _SHORTS = ir.VectorType(I8, 4 * LANES), ir.VectorType(I16, 2 * LANES)
HAS_VNNI = ("+avx512vnni" if HAS_AVX512 else "+avxvnni") in CPU_FEATURES
_HAS_MADDUBS = ("+avx512bw" if HAS_AVX512 else "+avx2") in CPU_FEATURES
_HAS_SDOT = "+dotprod" in CPU_FEATURES
_MADDUBS = "llvm.x86.avx512.pmaddubs.w.512" if HAS_AVX512 else "llvm.x86.avx2.pmadd.ub.sw"
_MADD = "llvm.x86.avx512.pmaddw.d.512" if HAS_AVX512 else "llvm.x86.avx2.pmadd.wd"


@intrinsic
def quantize_group(_: Any, x: Any, row: Any, group: Any, out: Any) -> Any:
    """A NaN or an infinity goes into the group's scale, and from there into every product."""

    def emit(e: Emitter, x: Any, row: Any, group: Any, out: Any) -> None:
        builder, words = e.builder, ir.VectorType(I32, GROUP)
        start, target = builder.mul(group, I64(GROUP)), builder.mul(group, I64(GROUP_WORDS))
        values = e.joined(
            [e.to_fp32(e.read(x, row, e.offset(start, at), LANES, True)) for at in range(0, GROUP, LANES)]
        )
        magnitudes = builder.and_(builder.bitcast(values, words), words([0x7FFFFFFF] * GROUP))
        largest = builder.bitcast(e.call(f"llvm.vector.reduce.umax.v{GROUP}i32", I32, magnitudes), F32)
        is_tiny, scale = builder.fcmp_ordered("<", largest, F32(2.0**-120)), builder.fmul(largest, F32(1 / 127))
        inverse = builder.select(is_tiny, F32(0), builder.fdiv(F32(127), largest))
        # Adding 1.5 * 2**23 leaves the nearest integer in the low bits.
        shifted = builder.fadd(builder.fmul(values, e.splat(inverse, GROUP)), values.type([12582912.0] * GROUP))
        codes = builder.sub(builder.bitcast(shifted, words), words([0x4B400000] * GROUP))
        packed = builder.bitcast(builder.trunc(codes, ir.VectorType(I8, GROUP)), ir.VectorType(I32, GROUP // 4))
        e.write(out, row, target, packed, full=True)
        halves = [e.shuffle(codes, codes, range(at, at + 16)) for at in (0, 16)]
        first, second = (builder.neg(e.call("llvm.vector.reduce.add.v16i32", I32, half)) for half in halves)
        sums = {(0, 16): first, (16, 32): second, (0, 32): builder.add(first, second)}
        stored = {place: builder.mul(sums[low, high], I32(zero)) for (zero, low, high), place in OFFSETS.items()}
        stored |= {SCALE: scale, NEGATED_SUM: builder.fmul(builder.sitofp(sums[0, 32], F32), scale)}
        for place, value in stored.items():
            builder.store(builder.bitcast(value, I32), e.address(out, row, e.offset(target, place)))

    return lowered(types.none, [x, types.int64, types.int64, out], emit)


def _pair_sums(e: Emitter, codes: Any, x: Any, bits: int) -> Any:
    builder = e.builder
    codes, x = builder.bitcast(codes, BYTES), builder.bitcast(x, BYTES)
    if bits == 8:  # the instruction's first operand is unsigned, so the signs move to the second
        if HAS_AVX512:
            x = builder.select(builder.icmp_signed("<", codes, BYTES(None)), builder.sub(BYTES(None), x), x)
        else:
            x = e.call("llvm.x86.avx2.psign.b", BYTES, x, codes)
        codes = e.call(f"llvm.abs.v{4 * LANES}i8", BYTES, codes, ir.IntType(1)(0))
    return e.call(_MADDUBS, _SHORTS, codes, x)


def _by_maddubs(e: Emitter, totals: list[Any], steps: Iterator[list[tuple[Any, Any]]], bits: int) -> list[Any]:
    fitting, add = max(1, 2 ** (7 - bits)), e.builder.add  # so many sums of two products fit in 16 bits
    for first in steps:
        shorts = [_pair_sums(e, *both, bits) for both in first]
        for step in islice(steps, fitting - 1):
            shorts = [add(own, _pair_sums(e, *both, bits)) for own, both in zip(shorts, step, strict=True)]
        ones = _SHORTS([1] * 2 * LANES)
        totals = [add(total, e.call(_MADD, WORDS, own, ones)) for total, own in zip(totals, shorts, strict=True)]
    return totals


def _by_vnni(e: Emitter, total: Any, codes: Any, x: Any) -> Any:
    return e.call(f"llvm.x86.avx512.vpdpbusd.{32 * LANES}", WORDS, total, codes, x)


def _by_sdot(e: Emitter, total: Any, codes: Any, x: Any) -> Any:
    """Arm's instruction, by name: LLVM finds it by itself only where the order of the lanes is free."""

    def part(whole: Any, index: int, count: int) -> Any:
        return e.shuffle(whole, whole, range(index * count, (index + 1) * count))

    codes, x = e.builder.bitcast(codes, BYTES), e.builder.bitcast(x, BYTES)
    name, result = "llvm.aarch64.neon.sdot.v4i32.v16i8", ir.VectorType(I32, 4)
    return e.joined(
        [e.call(name, result, part(total, at, 4), part(codes, at, 16), part(x, at, 16)) for at in range(LANES // 4)]
    )


def _portably(e: Emitter, total: Any, codes: Any, x: Any) -> Any:
    builder, eight = e.builder, _SHORTS([8] * 2 * LANES)
    codes, x = builder.bitcast(codes, _SHORTS), builder.bitcast(x, _SHORTS)
    even = builder.mul(*(builder.ashr(builder.shl(each, eight), eight) for each in (codes, x)))
    odd = builder.mul(*(builder.ashr(each, eight) for each in (codes, x)))
    pairs, sixteen = builder.bitcast(builder.add(even, odd), WORDS), WORDS([16] * LANES)  # at most 2 * 128 * 127
    low, high = builder.ashr(builder.shl(pairs, sixteen), sixteen), builder.ashr(pairs, sixteen)
    return builder.add(total, builder.add(low, high))


def dot(e: Emitter, totals: list[Any], steps: Iterable[list[tuple[Any, Any]]], bits: int) -> list[Any]:
    """Add to each lane of each total the exact dot products of four bytes. A step has codes and `x` for each total.

    Codes have so many `bits`. Those of 8 are signed, except with VNNI. The totals take turns, so that no instruction
    waits for the one before it, and only one step's operands are in registers.
    """
    if _HAS_MADDUBS and not HAS_VNNI:
        return _by_maddubs(e, totals, iter(steps), bits)
    add = _by_vnni if HAS_VNNI else _by_sdot if _HAS_SDOT else _portably
    for step in steps:
        totals = [add(e, total, *both) for total, both in zip(totals, step, strict=True)]
    return totals
