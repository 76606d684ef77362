"""A file's rows, each with its line, and with every value as it was typed.

The readers of `datasets` serve Parquet alone. Those for JSON and CSV give no line for a fault, and they guess at types:
"2024-01-02" becomes a time, and "1.50" may become 1.5.
"""

import csv
import glob
import json
import re
from collections.abc import Callable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any, Self

from mla_moe.trainers.data.text import COMPRESSIONS, fault, lines

Row = dict[str, Any]
Rows = Iterator[tuple[int, Row]]

TITLE_HINT = "If that is a title above the header, delete it."
_BETWEEN_RECORDS = re.compile(r"[\s,\ufeff]*")  # files that were joined keep their byte-order marks
_LONGEST_CELL = 2**31 - 1


class _TypedFloat(float):
    """A number that still reads 1.50 where it is used as text."""

    typed: str

    def __new__(cls, typed: str) -> Self:
        number = super().__new__(cls, typed)
        number.typed = str(typed)
        return number

    def __str__(self) -> str:
        return self.typed


_JSON = json.JSONDecoder(parse_float=_TypedFloat, parse_constant=lambda _: None)


def _objects(file: Path, text: str, line: int) -> Rows:
    """The objects in a text that starts at `line`. They may be in one array."""
    first_line, counted, end = line, 0, len(text.rstrip())
    is_array = text.lstrip().startswith("[")
    at = text.index("[") + 1 if is_array else 0
    is_closed = is_array and text.endswith("]", 0, end)
    while (at := _BETWEEN_RECORDS.match(text, at).end()) < end - is_closed:  # type: ignore[union-attr]
        line, counted = line + text.count("\n", counted, at), at
        try:
            row, at = _JSON.raw_decode(text, at)
        except json.JSONDecodeError as error:
            place = min(error.pos, end)
            start = text.rfind("\n", 0, place) + 1
            near = text[max(start, place - 30) : place + 30].partition("\n")[0]
            cause = f"this is not valid JSON. {error.msg}: column {place - start + 1}, near {near!r}."
            raise fault(file, first_line + text.count("\n", 0, place), cause) from None
        except (RecursionError, ValueError) as error:
            raise fault(file, line, f"this JSON is too deeply nested, or has too long a number: {error}") from None
        if not isinstance(row, dict):
            raise fault(file, line, f"a record must be a JSON object, not {row!r:.60}.")
        yield line, row
    if is_array and (not is_closed or at >= end):
        raise fault(file, first_line + text.count("\n", 0, end), "the array has no closing ], so it may be cut off.")


def _from_first_text(file: Path) -> tuple[int, str, Iterator[str]]:
    """The first line that is not blank, after its number and before the lines that follow."""
    rest = lines(file)
    return *next(((number, line) for number, line in enumerate(rest, 1) if line.strip()), (1, "")), rest


def _json(file: Path) -> Rows:
    """JSON Lines are streamed. Either ending is used for either layout, so the first line decides."""
    start, first, rest = _from_first_text(file)
    if re.match(r"\s*\{.*\},?\s*$" if ending(file) == ".json" else r"\s*\{\s*\S", first):
        for number, line in enumerate(chain([first], rest), start):
            yield from _objects(file, line, number)
    else:
        yield from _objects(file, first + "".join(rest), start)


def _table(file: Path) -> Rows:
    """The header shows the separator, and whether a space follows it. It comes again where files were joined."""
    start, first, rest = _from_first_text(file)
    separator = max("\t,;" if ending(file) == ".tsv" else ",;\t", key=first.count)
    is_spaced = 0 < first.count(separator) == first.count(f"{separator} ")
    csv.field_size_limit(_LONGEST_CELL)
    reader = csv.reader(chain([first], rest), delimiter=separator, skipinitialspace=is_spaced, strict=True)
    header: list[str] = []
    line, has_rows = start, False
    try:
        for cells in reader:
            filled = max((place for place, cell in enumerate(cells, 1) if cell.strip()), default=0)
            if not header:
                header, header_line = cells[:filled], line
                if len(named := [name for name in header if name]) != len({*named}):
                    raise fault(file, line, f"the header names a column twice: {header}. {TITLE_HINT}")
            elif filled and not (len(header) > 1 and [cells[0].lstrip("\ufeff"), *cells[1:filled]] == header):
                if not filled <= len(header) <= len(cells):
                    counts = f"it has {len(cells)} cells, but the header in line {header_line} has {len(header)}."
                    hint = "" if has_rows else f" {TITLE_HINT}"
                    raise fault(file, line, f"{counts}{hint} Text that holds a {separator!r} needs quotes.")
                yield line, dict(zip(header, cells, strict=False))
                has_rows = True
            line = start + reader.line_num
    except csv.Error as error:
        cause = f'a quoted cell does not end at its closing quote ({error}). Inside one, write a quote as "".'
        raise fault(file, line, cause) from None


def _parquet(file: Path) -> Rows:
    import datasets  # which takes a second, and which the other formats do without

    try:
        rows = datasets.load_dataset("parquet", data_files=glob.escape(str(file.absolute())), streaming=True)
        yield from enumerate(rows["train"], 1)
    except (OSError, ValueError) as error:
        raise ValueError(f"{file} cannot be read: {error}") from error


def _plain(file: Path) -> Rows:
    return ((number, {"text": line.rstrip()}) for number, line in enumerate(lines(file), 1))


PLAIN = (".txt", ".md", ".raw")
TABLES = (".csv", ".tsv")
READERS: dict[str, Callable[[Path], Rows]] = {
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), _json),
    **dict.fromkeys(TABLES, _table),
    ".parquet": _parquet,
    **dict.fromkeys(PLAIN, _plain),
}


def ending(file: Path) -> str:
    """The suffix that names the format: `.csv` for `Data.CSV.gz`."""
    return (file.with_suffix("") if file.suffix.lower() in COMPRESSIONS else file).suffix.lower()


def rows(file: Path) -> Rows:
    """Rows with nothing in them are passed over. In Parquet, a row's number stands for its line."""
    for line, row in READERS[ending(file)](file):
        if not all(map(is_blank, row.values())):
            yield line, row


def is_blank(value: Any) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())
