"""Unpacks llama.cpp's blocks where they lie, with one row of the matrix in each lane.

Such rows are a panel. Transposing them as they are read makes every format plain arithmetic on 32-bit words, and leaves
no sum across lanes. The result is the interleaved layout for which other engines repack the whole model.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

from gguf import GGMLQuantizationType
from llvmlite import ir
from numba import types
from numba.extending import models, register_model

from mla_moe.modeling.kernels.cpu.emitter import (
    CPU_FEATURES,
    FLOATS,
    HAS_AVX512,
    I16,
    I32,
    I64,
    LANES,
    WORDS,
    Emitter,
    constant,
)
from mla_moe.modeling.kernels.cpu.integers import BYTES, GROUP, HAS_VNNI
from mla_moe.modeling.kernels.ggml import LAYOUTS, BitField, six_bit_scales

_WIDEST_READ = 64 if HAS_AVX512 else 16  # bytes. Narrow vectors are put together faster by loads than by shuffles
_HAS_FP16 = "+f16c" in CPU_FEATURES or "+neon" in CPU_FEATURES


class Format(types.Dummy):
    """An argument that has a stage compiled for one block format."""

    def __init__(self, kind: GGMLQuantizationType) -> None:
        super().__init__(kind.name)
        self.layout = layout = LAYOUTS[kind]
        self.zero = 128 if layout.bits == 8 and HAS_VNNI else layout.zero  # VNNI's codes are unsigned
        self.scale_count = 1 if layout.byte_scales is None else 2  # in a group
        self.has_minimum = layout.six_bit_scales is not None
        self.vectors = GROUP // 4 + self.scale_count + self.has_minimum


register_model(Format)(models.OpaqueModel)
FORMATS = {kind: Format(kind) for kind in LAYOUTS}


class Group(NamedTuple):
    """32 weights of each row of a panel."""

    codes: Callable[[int], Any]  # emits word number i, of four codes, only where it is needed
    scales: list[Any]  # one, or one for each half
    minimums: list[Any]  # one or none

    def write(self, e: Emitter, panel: Any, row: Any) -> None:
        for index, values in enumerate([*map(self.codes, range(GROUP // 4)), *self.scales, *self.minimums]):
            e.write(panel, row, I64(index * LANES), e.builder.bitcast(values, FLOATS), full=True)

    @classmethod
    def read(cls, e: Emitter, form: Format, panel: Any, row: Any) -> "Group":
        def stored(index: int) -> Any:
            return e.read(panel, row, I64(index * LANES), LANES, full=True)

        floats = [stored(index) for index in range(GROUP // 4, form.vectors)]
        return cls(
            lambda index: e.builder.bitcast(stored(index), WORDS),
            floats[: form.scale_count],
            floats[form.scale_count :],
        )


class _Bytes:
    """Four bytes in each lane. A shift moves bits between them, so a mask must follow it."""

    def __init__(self, e: Emitter, words: Any) -> None:
        self.e, self.words = e, words

    def __and__(self, mask: int) -> "_Bytes":
        return _Bytes(self.e, self.e.builder.and_(self.words, constant(mask * 0x01010101)))

    def __or__(self, other: "_Bytes") -> "_Bytes":
        return _Bytes(self.e, self.e.builder.or_(self.words, other.words))

    def __rshift__(self, by: int) -> "_Bytes":
        shift = self.e.builder.lshr if by >= 0 else self.e.builder.shl
        return _Bytes(self.e, shift(self.words, constant(abs(by))))

    def number(self, index: int) -> Any:
        """One of the bytes, which is signed, as fp32."""
        builder = self.e.builder
        return builder.sitofp(builder.ashr(builder.shl(self.words, constant(24 - 8 * index)), constant(24)), FLOATS)


def _from_fp16(e: Emitter, words: Any) -> Any:
    """The fp16 in each word's lower half."""
    builder = e.builder
    if _HAS_FP16:
        halves = builder.trunc(words, ir.VectorType(I16, LANES))
        return builder.fpext(builder.bitcast(halves, ir.VectorType(ir.HalfType(), LANES)), FLOATS)
    fields = builder.and_(builder.ashr(builder.shl(words, constant(16)), constant(3)), constant(0x8FFFE000))
    is_finite = builder.icmp_unsigned("!=", builder.and_(words, constant(0x7C00)), constant(0x7C00))
    fields = builder.select(is_finite, fields, builder.or_(fields, constant(0x7F800000)))
    return builder.fmul(builder.bitcast(fields, FLOATS), constant(2.0**112))


def _by_piece(e: Emitter, rows: list[Any]) -> list[Any]:
    """For each 128 bits of the rows, a vector that has those of every row."""
    pieces = rows[0].type.count // 4
    step = len(rows) // pieces
    vectors = [e.joined(rows[at : at + step]) for at in range(0, len(rows), step)]
    for _ in range(pieces.bit_length() - 1):
        twos = list(zip(vectors[::2], vectors[1::2], strict=True))
        picks = [[lane for lane in range(2 * LANES) if lane // 4 % 2 == odd] for odd in range(2)]
        vectors = [e.shuffle(*both, lanes) for lanes in picks for both in twos]
    return vectors


def _transposed(e: Emitter, a: Any, b: Any, c: Any, d: Any) -> list[Any]:
    """Transpose the four by four words in each 128 bits."""

    def mixed(first: Any, second: Any, *picks: int) -> Any:
        lanes = [base + pick % 4 + pick // 4 * LANES for base in range(0, LANES, 4) for pick in picks]
        return e.shuffle(first, second, lanes)

    halves = [(mixed(a, b, *picks), mixed(c, d, *picks)) for picks in ((0, 4, 1, 5), (2, 6, 3, 7))]
    return [mixed(*both, *picks) for both in halves for picks in ((0, 1, 4, 5), (2, 3, 6, 7))]


class Block:
    """The block at byte `start` of each of `rows`."""

    def __init__(self, e: Emitter, form: Format, matrix: Any, rows: list[Any], start: Any) -> None:
        self.e, self.form, self.matrix, self.rows, self.start = e, form, matrix, rows, start
        self.layout = form.layout
        self.transposed: dict[tuple[int, int], list[Any]] = {}

    def _words(self, place: int, count: int) -> list[Any]:
        """So many bytes from `place` on, as a vector for every four."""
        if (place, count) not in self.transposed:
            e, at, words = self.e, self.e.offset(self.start, place), ir.VectorType(I32, count // 4)
            read = [e.builder.bitcast(e.read(self.matrix, row, at, count, full=True), words) for row in self.rows]
            pieces = zip(*(_by_piece(e, read[index::4]) for index in range(4)), strict=True)
            self.transposed[place, count] = [word for four in pieces for word in _transposed(e, *four)]
        return self.transposed[place, count]

    def _byte(self, place: int) -> tuple[_Bytes, int]:
        """A word that holds this byte, and its index there."""
        first = min(place // 16 * 16, self.layout.size - 16)
        return _Bytes(self.e, self._words(first, 16)[(place - first) // 4]), (place - first) % 4

    def _half(self, place: int) -> Any:
        word, index = self._byte(place)
        return _from_fp16(self.e, (word >> 8 * index).words)

    def _bits(self, field: BitField, weight: int, lowest: int) -> _Bytes:
        """The field's bits of four weights, moved up to bit `lowest`."""
        e, per_run = self.e, field.run * 8 // field.bits
        place = field.start + weight // per_run * field.run + weight % field.run
        shift = weight % per_run // field.run * field.bits
        if field.run > 1:
            count = min(_WIDEST_READ, self.layout.weights * field.bits // 8)
            inside = (place - field.start) % count
            word = _Bytes(e, self._words(place - inside, count)[inside // 4])
            return (word >> (shift - lowest)) & ((2**field.bits - 1) << lowest)
        word, index = self._byte(place)  # all four are in one byte
        stored = e.builder.bitcast(word.words, BYTES)
        repeated = e.shuffle(stored, stored, [lane // 4 * 4 + index for lane in range(4 * LANES)])
        own = e.builder.and_(repeated, BYTES([1 << shift + lane % 4 for lane in range(4 * LANES)]))
        is_set = e.builder.icmp_unsigned("!=", own, BYTES(None))
        return _Bytes(
            e, e.builder.bitcast(e.builder.select(is_set, BYTES([1 << lowest] * 4 * LANES), BYTES(None)), WORDS)
        )

    def _codes(self, group: int, word: int) -> Any:
        (low, *high), weight = self.layout.fields, group * GROUP + 4 * word
        codes = self._bits(low, weight, 0)
        for field in high:
            codes |= self._bits(field, weight, low.bits)
        return (
            codes.words if self.form.zero == self.layout.zero else self.e.builder.xor(codes.words, constant(0x80808080))
        )

    def groups(self) -> Iterator[Group]:
        layout, times = self.layout, self.e.builder.fmul
        scale = self._half(layout.scale)
        for index in range(layout.weights // GROUP):
            scales, minimums = [scale], []
            if (start := layout.byte_scales) is not None:
                scales = [times(scale, _Bytes.number(*self._byte(start + 2 * index + half))) for half in range(2)]
            if (start := layout.six_bit_scales) is not None:
                both = six_bit_scales(*(self._byte(start + at)[0] for at in (0, 4, 8)))
                factor, offset = (each[index // 4].number(index % 4) for each in both)
                scales, minimums = [times(scale, factor)], [times(self._half(layout.scale + 2), offset)]
            yield Group(partial(self._codes, index), scales, minimums)
