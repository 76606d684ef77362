"""An endless stream of packed rows, mixed from several sources, that can be picked up exactly where it stopped.

A source is read a window at a time, so memory does not grow with the corpus. Each window is packed by best fit, which
cuts no document that fits in a row (Ding et al., as cited in §4.1), and its rows are shuffled. Every random choice is
seeded by its place in the data, so a position holds no generator's state.

Best fit needs every document's length before any row exists. So the ranks share the tokenizing, a group of documents
each, and exchange the tokens. Each then packs the same rows, however many ranks there are.
"""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from itertools import islice
from typing import Any

import datasets
import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from trl import pack_dataset

from mla_moe.modeling.batch.sequences import IGNORED
from mla_moe.tokenization.documents import DocumentEncoder
from mla_moe.trainers.data.sources import Place, Source

WINDOW_TOKENS = 2**20  # over all sources
_FEWEST_WINDOW_ROWS = 32
_ENCODED_AT_ONCE = 2**17  # characters

# `input_ids`, and the `seq_lengths` of the documents in them.
Row = dict[str, np.ndarray]
# Groups of documents as sequences of tokens, each group with the place after it.
Encoded = Iterator[tuple[list[np.ndarray], Place]]


def _in_groups(documents: Iterator[tuple[str, Place]]) -> Iterator[tuple[list[str], Place]]:
    """Enough documents at a time to keep the tokenizer's threads busy."""
    group, characters = [], 0
    for text, place in documents:
        group.append(text)
        characters += len(text)
        if characters >= _ENCODED_AT_ONCE:
            yield group, place
            group, characters = [], 0
    if group:
        yield group, place


def _encoded_together(
    documents: Iterator[tuple[str, Place]], encoder: DocumentEncoder, length: int, seed: int
) -> Encoded:
    """All ranks read this at the same pace. Each group has its own seed, so any rank may encode it."""
    rank, ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    groups = _in_groups(documents)
    while turn := list(islice(groups, ranks)):
        texts, place = turn[rank] if rank < len(turn) else ([], (0, 0, 0))
        encoded = [list(encoder(texts, length, np.random.default_rng([seed, *place, 1]))) if texts else []] * ranks
        if ranks > 1:
            dist.all_gather_object(encoded, encoded[rank])
        yield from zip(encoded, (place for _, place in turn), strict=False)


def encoded_alone(
    documents: Iterator[tuple[str, Place]], encoder: DocumentEncoder, length: int, rng: np.random.Generator
) -> Encoded:
    return ((list(encoder(texts, length, rng)), place) for texts, place in _in_groups(documents))


def pack_window(groups: Encoded, length: int, tokens: int, rng: np.random.Generator) -> tuple[list[Row], Place | None]:
    """The shuffled rows of about the next `tokens`, and the place after them, or None if the documents ran out."""
    sequences: list[np.ndarray] = []
    end = None
    for encoded, place in groups:
        sequences += encoded
        if (tokens := tokens - sum(map(len, encoded))) <= 0:
            end = place
            break
    if not sequences:
        return [], None
    # Best fit keeps equal lengths in their order, which would bring the same neighbours together in each epoch.
    window = datasets.Dataset.from_dict({"input_ids": [sequences[i] for i in rng.permutation(len(sequences))]})
    packed = pack_dataset(window.to_iterable_dataset(), length, "bfd_split", {"batch_size": len(window)})
    table = next(packed.with_format("arrow").iter(len(window)))
    columns = (table[name].to_numpy() for name in ("input_ids", "seq_lengths"))
    rows = [{"input_ids": ids, "seq_lengths": lengths} for ids, lengths in zip(*columns, strict=True)]
    return [rows[i] for i in rng.permutation(len(rows))], end


@dataclass
class _Position:
    window: Place = (0, 0, 0)  # where the window starts
    length: int = 0  # of its rows
    used: int = 0  # rows
    is_shared: bool = False  # whether the ranks share the tokenizing. The runs of earlier releases go on without that

    def __post_init__(self) -> None:
        epoch, shard, record = self.window  # a list, from JSON
        self.window = epoch, shard, record


class _SourceRows:
    def __init__(self, source: Source, encoder: DocumentEncoder, seed: int, tokens: int, position: _Position) -> None:
        self.source, self.encoder, self.seed, self.tokens, self.position = source, encoder, seed, tokens, position
        self.documents = source.documents(seed, position.window)
        self.groups: Encoded | None = None
        self.rows: list[Row] = []
        self.next_window = position.window
        if position.length:
            self._pack()

    def _pack(self) -> None:
        window, length = self.position.window, self.position.length
        rng = np.random.default_rng([self.seed, *window])
        tokens = max(self.tokens, _FEWEST_WINDOW_ROWS * length)
        if not self.position.is_shared:
            self.groups = encoded_alone(self.documents, self.encoder, length, rng)
        elif self.groups is None:
            self.groups = _encoded_together(self.source.documents(self.seed, window), self.encoder, length, self.seed)
        self.rows, end = pack_window(self.groups, length, tokens, rng)
        if not self.rows and not any(window[1:]):
            raise ValueError(f"{self.source.name} holds no text.")
        self.next_window = end or (window[0] + 1, 0, 0)
        if end is None:
            self.documents, self.groups = self.source.documents(self.seed, self.next_window), None

    def take(self, length: int) -> Row:
        while self.position.used == len(self.rows) or self.position.length != length:
            self.groups = self.groups if self.position.length == length else None
            self.position = _Position(self.next_window, length, is_shared=self.position.is_shared)
            self._pack()
        self.position.used += 1
        return self.rows[self.position.used - 1]


class RowStream:
    """Packed rows from all sources. It resumes from the `position()` of an equal stream, also after JSON."""

    def __init__(
        self, sources: Sequence[Source], encoder: DocumentEncoder, seed: int, position: dict[str, Any] | None = None
    ) -> None:
        weights = np.array([source.weight for source in sources], float)
        self.shares = weights / weights.sum()
        saved = position["sources"] if position else [{"is_shared": True}] * len(sources)
        self.readers = [
            _SourceRows(source, encoder, seed + index, int(share * WINDOW_TOKENS), _Position(**place))
            for index, (source, share, place) in enumerate(zip(sources, self.shares, saved, strict=True))
        ]
        self.taken = np.array(position["taken"] if position else [0] * len(sources))

    def take(self, rows: int, length: int) -> list[Row]:
        """Each row comes from the source that is furthest behind its share, so that every step has the same mix."""
        taken = []
        for _ in range(rows):
            index = ((self.taken + 0.5) / self.shares).argmin()
            self.taken[index] += 1
            taken.append(self.readers[index].take(length))
        return taken

    def position(self) -> dict[str, Any]:
        return {"taken": self.taken.tolist(), "sources": [asdict(reader.position) for reader in self.readers]}


def collate(rows: Sequence[Row], mask_documents: bool) -> dict[str, Tensor]:
    """With `mask_documents`, position ids restart at each document, which masks attention and labels across them."""
    shape = len(rows), max(2, *(len(row["input_ids"]) for row in rows))
    batch = {name: np.zeros(shape, np.int64) for name in ("input_ids", "attention_mask", "position_ids")}
    for index, row in enumerate(rows):
        if filled := len(row["input_ids"]):
            lengths = row["seq_lengths"] if mask_documents else [filled]
            batch["input_ids"][index, :filled] = row["input_ids"]
            batch["attention_mask"][index, :filled] = 1
            batch["position_ids"][index, :filled] = np.concatenate([np.arange(length) for length in lengths])
    batch["labels"] = np.where(batch["position_ids"] > 0, batch["input_ids"], IGNORED)
    return {name: torch.from_numpy(values) for name, values in batch.items()}
