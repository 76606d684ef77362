"""The token rows to fit on, and those that are held out to measure the result."""

from collections.abc import Iterable
from itertools import chain
from typing import Any, NamedTuple

from mla_moe.tokenization.documents import leading_ids, plain_ids

SHORT_ROW = 512
_DEFAULT_TOKENS = 20_480
_TOKENS_READ = 2**20  # the rows are spread over this much of the data
_TOKENS_PER_CHANNEL = 16  # with fewer, the regressions on a hidden state learn noise
_HELD_OUT_CHATS = 4
_SHARE_IN_LONG_ROWS = 0.6

Row = list[int]


class Rows(NamedTuple):
    fitted: list[Row]
    held_out: dict[str, list[Row]]  # by the name that the closing table gives them

    def all(self) -> list[Row]:
        return [*self.fitted, *chain(*self.held_out.values())]

    def with_own_text(self, texts: list[Row], context: int) -> "Rows":
        """Some of them are joined into one long row, since the data's long rows may all be of one kind."""
        held = min(_HELD_OUT_CHATS, len(texts) // 4)
        held_out, alone, joined = texts[:held], texts[held:], Row()
        while len(alone) > len(texts) // 2 and len(joined) < context:
            joined += alone.pop()
        fitted = [row[:context] for row in (*alone, joined) if row]
        named = {"the source's own text": [row[:context] for row in held_out]} if held else {}
        return Rows(self.fitted + fitted, self.held_out | named)


def rows_of_length(length: int) -> str:
    return f"rows of {length:,}"


def data_rows(texts: Iterable[str], tokenizer: Any, tokens: int | None, context: int, hidden_size: int) -> Rows:
    """Up to `tokens` to fit on, in short rows and in rows of `context`. What is held out comes after all of those."""
    fewest = max(_TOKENS_PER_CHANNEL * hidden_size, 2 * context)
    if (tokens := tokens or max(fewest, _DEFAULT_TOKENS)) < fewest:
        raise ValueError(f"--tokens is {tokens:,}, and this model needs {fewest:,} at a --context of {context:,}.")
    stream, start = Row(), leading_ids(tokenizer)
    for text in texts:
        stream += plain_ids(tokenizer, text)
        if len(stream) >= max(_TOKENS_READ, 2 * tokens):
            break
    if len(stream) < fewest + context:
        raise ValueError(
            f"The data has {len(stream):,} tokens, and this model needs {fewest + context:,}: "
            f"{fewest:,} to fit on, and one row of --context to hold out."
        )
    end = len(stream) - context
    short, tokens = min(SHORT_ROW, context), min(tokens, end)

    def row(first: int, length: int) -> Row:
        ids = stream[first : first + length]
        return (ids if ids[: len(start)] == start else start + ids)[:length]

    long_rows = max(1, round(tokens * _SHARE_IN_LONG_ROWS / context))
    lengths = [context] * long_rows + [short] * ((tokens - long_rows * context) // short)
    gap, first, fitted = (end - sum(lengths)) // len(lengths), 0, []
    for length in lengths:
        fitted.append(row(first, length))
        first += length + gap
    held_out = {
        rows_of_length(short): [row(first, short) for first in range(end, len(stream) - short + 1, 2 * short)],
        rows_of_length(context): [row(end, context)],
    }
    return Rows(fitted, held_out)
