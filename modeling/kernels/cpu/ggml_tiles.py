"""The micro-kernels for llama.cpp's block formats. Ranges along a row are counted in groups of 32 weights.

A group's integer sum is exact, and `_add_groups` adds the groups in order, so all tiles give the same bits.
"""

from collections.abc import Callable, Iterator
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from mla_moe.modeling.kernels.cpu import integers
from mla_moe.modeling.kernels.cpu.emitter import FLOATS, I8, I32, I64, LANES, WORDS, Emitter, lowered, vector
from mla_moe.modeling.kernels.cpu.integers import GROUP, GROUP_WORDS
from mla_moe.modeling.kernels.cpu.tiles import prefetch, rows_from
from mla_moe.modeling.kernels.cpu.unpacking import FORMATS, Block, Format, Group

PANEL_WIDTH = max(form.vectors for form in FORMATS.values()) * LANES  # an unpacked panel has a row for each group
PANEL_GROUPS = 16  # so many are unpacked at a time, to stay in the L1 cache
_LINE, _STREAM_AHEAD_BYTES = 64, 768


def _add_groups(
    e: Emitter, form: Format, groups: list[Group], x: Any, tokens: list[Any], index: Any, cells: Any
) -> None:
    """Add group number `index` of each token, times that of each panel, to `cells`."""
    builder, start = e.builder, e.builder.mul(index, I64(GROUP_WORDS))
    operands = [(token, group) for token in tokens for group in groups]

    def word(token: Any, place: int, kind: Any = WORDS) -> Any:
        return builder.bitcast(e.splat(builder.load(e.address(x, token, e.offset(start, place)))), kind)

    def step(at: int) -> list[tuple[Any, Any]]:
        codes = [group.codes(at) for group in groups]
        return [(own, words) for words in (word(token, at) for token in tokens) for own in codes]

    count, scaled = GROUP // 4 // form.scale_count, [None] * len(cells)
    for part, first in enumerate(range(0, GROUP // 4, count)):
        offset = integers.OFFSETS.get((form.zero, 4 * first, 4 * (first + count)))
        exact = [word(token, offset) if offset else WORDS(None) for token, _ in operands]
        exact = integers.dot(e, exact, map(step, range(first, first + count)), form.layout.bits)
        for i, (_, group) in enumerate(operands):
            values, scale = builder.sitofp(exact[i], FLOATS), group.scales[part]
            scaled[i] = e.multiply_add(values, scale, scaled[i]) if part else builder.fmul(values, scale)
    for cell, values, (token, group) in zip(cells, scaled, operands, strict=True):
        total = e.multiply_add(values, word(token, integers.SCALE, FLOATS), builder.load(cell))
        for minimum in group.minimums:
            total = e.multiply_add(minimum, word(token, integers.NEGATED_SUM, FLOATS), total)
        builder.store(total, cell)


def _groups(e: Emitter, form: Format, weight: Any, rows: list[Any], block: Any, ahead: Any) -> Iterator[Group]:
    """The groups of one block. Between them it fetches as much of each row, from `ahead` bytes further on."""
    layout, count = form.layout, form.layout.weights // GROUP
    start = e.builder.mul(block, I64(layout.size))
    lines = [(row, e.offset(e.builder.add(start, ahead), at)) for at in range(0, layout.size, _LINE) for row in rows]
    for index, group in enumerate(Block(e, form, weight, rows, start).groups()):
        for line in lines[len(lines) * index // count : len(lines) * (index + 1) // count]:
            prefetch(e, weight, *line)
        yield group


@intrinsic
def start_streams(_: Any, weight: Any, row: Any, apart: Any) -> Any:
    """Fetch the start of each of `one_token`'s streams, which no earlier call has done."""

    def emit(e: Emitter, weight: Any, row: Any, apart: Any) -> None:
        with e.loop(I64(_STREAM_AHEAD_BYTES), _LINE) as line:
            for own in rows_from(e, weight, row, LANES, apart):
                prefetch(e, weight, own, line)

    return lowered(types.none, [weight, types.int64, types.int64], emit)


@intrinsic
def one_token(_: Any, x: Any, weight: Any, form: Any, row: Any, apart: Any, out: Any, column: Any) -> Any:
    """`out[0, column + j] = x[0] . weight[row + j]`, for a panel that is unpacked in registers.

    j goes in steps of `apart`, so that over several calls each lane reads one long stream.
    """
    size, step = form.layout.size, form.layout.weights // GROUP

    def emit(e: Emitter, x: Any, weight: Any, _: Any, row: Any, apart: Any, out: Any, column: Any) -> None:
        builder, rows = e.builder, rows_from(e, weight, row, LANES, apart)
        cell = cgutils.alloca_once_value(builder, FLOATS(None))
        with e.loop(builder.udiv(builder.extract_value(weight.shape, 1), I64(size)), 1) as block:
            for index, group in enumerate(_groups(e, form, weight, rows, block, I64(_STREAM_AHEAD_BYTES))):
                _add_groups(e, form, [group], x, [I64(0)], e.offset(builder.mul(block, I64(step)), index), [cell])
        for lane in range(LANES):
            target = e.address(out, I64(0), builder.add(column, builder.mul(apart, I64(lane))))
            builder.store(builder.extract_element(builder.load(cell), I32(lane)), target)

    return lowered(types.none, [x, weight, form, types.int64, types.int64, out, types.int64], emit)


@intrinsic
def unpack(_: Any, weight: Any, form: Any, row: Any, first: Any, panel: Any, ahead: Any) -> Any:
    """Fill `panel` from `row` on, with whole blocks from group `first` on. It fetches those `ahead` rows further on."""

    def emit(e: Emitter, weight: Any, _: Any, row: Any, first: Any, panel: Any, ahead: Any) -> None:
        builder, rows, step = e.builder, rows_from(e, weight, row, LANES, I64(1)), form.layout.weights // GROUP
        ahead = builder.mul(ahead, builder.extract_value(weight.strides, 0))
        with e.loop(builder.extract_value(panel.shape, 0), step) as at:
            block = builder.udiv(builder.add(first, at), I64(step))
            for index, group in enumerate(_groups(e, form, weight, rows, block, ahead)):
                group.write(e, panel, e.offset(at, index))

    return lowered(types.none, [weight, form, types.int64, types.int64, panel, types.int64], emit)


def panel_tile(tokens: int, panels: int) -> Callable[..., None]:
    """Add to `out[token:, column:]` the product of so many `tokens` and unpacked `panels`, from group `first` on.

    At group 0 it overwrites. For each group it fetches the next `step` bytes of `coming`, from byte `ahead` on.
    """

    @intrinsic
    def tile(
        _: Any, x: Any, token: Any, first: Any, form: Any, unpacked: Any, out: Any, column: Any, fetch: Any, coming: Any
    ) -> Any:
        def emit(e: Emitter, *args: Any) -> None:
            (x, token, first, _, unpacked, out, column, (ahead, step), coming), builder = args, e.builder
            x_rows, is_first = rows_from(e, x, token, tokens, I64(1)), builder.icmp_signed("==", first, I64(0))
            places = [(e.offset(token, i), e.offset(column, j * LANES)) for i in range(tokens) for j in range(panels)]
            starts = [builder.select(is_first, FLOATS(None), e.read(out, *place, LANES, True)) for place in places]
            cells = [cgutils.alloca_once_value(builder, start) for start in starts]
            with e.loop(builder.udiv(builder.extract_value(unpacked.shape, 0), I64(panels)), 1) as at:
                with e.loop(step, _LINE) as line:
                    prefetch(e, coming, I64(0), builder.add(builder.add(ahead, builder.mul(at, step)), line))
                rows = [e.offset(builder.mul(at, I64(panels)), index) for index in range(panels)]
                read = [Group.read(e, form, unpacked, row) for row in rows]
                _add_groups(e, form, read, x, x_rows, builder.add(first, at), cells)
            for place, cell in zip(places, cells, strict=True):
                e.write(out, *place, builder.load(cell), full=True)

        index = types.int64
        return lowered(types.none, [x, index, index, form, unpacked, out, index, fetch, coming], emit)

    return tile


@intrinsic
def dequantized(_: Any, form: Any, panel: Any, group: Any, lane: Any, column: Any) -> Any:
    """A vector of one row's weights, from this `column` of an unpacked group on."""

    def emit(e: Emitter, _: Any, panel: Any, group: Any, lane: Any, column: Any) -> Any:
        builder, words = e.builder, ir.VectorType(I32, LANES // 4)(ir.Undefined)

        def stored(index: Any) -> Any:
            return builder.load(e.address(panel, group, builder.add(builder.mul(index, I64(LANES)), lane)))

        for index in range(LANES // 4):
            word = stored(e.offset(builder.udiv(column, I64(4)), index))
            words = builder.insert_element(words, builder.bitcast(word, I32), I32(index))
        codes = builder.sub(builder.bitcast(words, ir.VectorType(I8, LANES)), e.splat(I8(form.zero)))
        scale = stored(e.offset(builder.udiv(column, I64(GROUP // form.scale_count)), GROUP // 4))
        values = builder.fmul(builder.sitofp(codes, FLOATS), e.splat(scale))
        return builder.fsub(values, e.splat(stored(I64(form.vectors - 1)))) if form.has_minimum else values

    return lowered(vector, [form, panel, types.int64, types.int64, types.int64], emit)
