import gzip
import json
import os
import tracemalloc
import zlib
from collections import Counter
from pathlib import Path

import corpora
import datasets
import numpy as np
import pytest
import tiny
from tokenizers import Tokenizer
from torch.profiler import profile
from transformers import AutoTokenizer

from mla_moe.tokenization.documents import DocumentEncoder
from mla_moe.tokenization.fim import FIM_TOKENS
from mla_moe.tokenization.training import train_tokenizer
from mla_moe.trainers.pretraining import packing, read_source
from mla_moe.trainers.pretraining.packing import RowStream, collate

BOS, EOS = 0, 1
AWKWARD = "x = 12345.\n\nDone:\n  if(a.b) {\r\n\treturn 你好世界です; }  \n naïve ⌘🙂 don't"


def encoded(texts, length=1000, fim_rate=0, split_rate=0):
    encoder = DocumentEncoder(corpora.tokenizer(), fim_rate, split_rate)
    return [ids.tolist() for ids in encoder(texts, length, np.random.default_rng(0))]


def stream(sources, position=None, rate=0.0):
    return RowStream(sources, DocumentEncoder(corpora.tokenizer(), rate, rate), 0, position)


def in_order(ids):
    """The text of a sequence, with any middle put back."""
    text = corpora.tokenizer().decode(ids, skip_special_tokens=True)
    begin, hole, end = FIM_TOKENS
    if begin not in text:
        return text
    assert (ids[0], ids[-1], text.index(begin)) == (BOS, EOS, 0)
    prefix, rest = text.removeprefix(begin).split(hole)
    suffix, middle = rest.split(end)
    return prefix + middle + suffix


def words(backend, text):
    return [text[start:end] for _, (start, end) in backend.pre_tokenizer.pre_tokenize_str(text)]


def test_a_trained_tokenizer_has_v3s_rules_and_survives_a_save(tmp_path):
    corpora.tokenizer().save_pretrained(tmp_path)
    tokenizer = AutoTokenizer.from_pretrained(tmp_path)
    assert len(tokenizer) == corpora.MODEL["vocab_size"]
    assert (tokenizer.bos_token_id, tokenizer.eos_token_id, tokenizer.pad_token_id) == (0, 1, 2)
    ids = tokenizer.encode(AWKWARD + FIM_TOKENS[0])
    assert ids == corpora.tokenizer().encode(AWKWARD + FIM_TOKENS[0]) and ids[0] == BOS
    assert tokenizer.decode(ids, skip_special_tokens=True) == AWKWARD + FIM_TOKENS[0]
    assert words(tokenizer.backend_tokenizer, "a 12345.\n\nb世界.c") == [
        "a",
        " ",
        "123",
        "45",
        ".\n\n",
        "b",
        "世界",
        ".c",
    ]
    with pytest.raises(ValueError, match="vocab_size must be at least"):
        train_tokenizer(["text"], 256)


@pytest.mark.skipif("DEEPSEEK_TOKENIZER" not in os.environ, reason="needs the real tokenizer")
def test_the_rules_and_added_tokens_are_the_real_ones():
    real = Tokenizer.from_file(str(Path(os.environ["DEEPSEEK_TOKENIZER"], "tokenizer.json")))
    ours = corpora.tokenizer().backend_tokenizer
    text = AWKWARD + Path(__file__).read_text() + "".join(map(chr, range(0x3000, 0xA000, 5)))
    assert words(ours, text) == words(real, text)
    added = [{(t.content, t.special) for t in each.get_added_tokens_decoder().values()} for each in (ours, real)]
    assert added[0] == {token for token in added[1] if "place" not in token[0]}


def test_fim_takes_its_share_of_documents_and_loses_no_text():
    texts = corpora.documents(1000)
    sequences = encoded(texts, fim_rate=0.1)
    begin = corpora.tokenizer().convert_tokens_to_ids(FIM_TOKENS[0])
    assert 75 < sum(begin in ids for ids in sequences) < 125
    assert list(map(in_order, sequences)) == texts


def test_each_part_of_a_long_document_gets_fim_within_its_row():
    text = "".join(corpora.documents(40)).encode("ascii", "ignore").decode()
    sequences = encoded([text], length=40, fim_rate=1)
    assert max(map(len, sequences)) <= 40
    assert "".join(map(in_order, sequences)) == text
    assert np.mean([ids[-1] == EOS for ids in sequences]) > 0.9


def test_a_share_of_joined_line_breaks_is_split():
    joined, stop, newline = corpora.tokenizer().convert_tokens_to_ids([".Ċ", ".", "Ċ"])
    [ids] = encoded(["the cat.\n" * 1000], length=10**4, split_rate=0.25)
    counts = Counter(ids)
    assert 200 < counts[stop] == counts[newline] == 1000 - counts[joined] < 300
    assert in_order(ids) == "the cat.\n" * 1000


def test_fim_needs_its_tokens():
    with pytest.raises(ValueError, match="FIM needs"):
        DocumentEncoder(tiny.tokenizer(), 0.1, 0)


@pytest.mark.parametrize("shards", [0, 4])
def test_an_epoch_holds_every_document_once_and_whole_if_it_fits(shards):
    texts = corpora.documents(200)
    expected = Counter(map(tuple, encoded(texts, 37)))
    assert {tuple(ids) for ids in encoded(texts) if len(ids) <= 37} < expected.keys()
    reader, packed, count = stream([corpora.source(texts, shards=shards)]), Counter(), 0
    while packed.total() < expected.total():
        [row], count = reader.take(1, 37), count + 1
        assert len(row["input_ids"]) <= 37
        packed.update(tuple(ids) for ids in np.split(row["input_ids"], row["seq_lengths"].cumsum()[:-1]))
    assert packed == expected
    assert sum(map(len, packed.elements())) > 0.95 * 37 * count


def test_weights_are_shares_of_rows_whatever_the_documents_lengths():
    sources = [corpora.source(["cat"] * 50, 3), corpora.source(["dog" + " dog" * 500], 1)]
    texts = [in_order(row["input_ids"].tolist()) for row in stream(sources).take(40, 32)]
    assert sum("cat" in text for text in texts) == 30


def test_a_stream_continues_from_any_position(monkeypatch):
    monkeypatch.setattr(packing, "WINDOW_TOKENS", 1)
    monkeypatch.setattr(packing, "_ENCODED_AT_ONCE", 100)
    sources = [corpora.source(corpora.documents(50), 2, shards=3), corpora.source(corpora.documents(40, 1), shards=0)]
    lengths = [16] * 8 + [24] * 4
    unbroken, positions, steps = stream(sources, rate=0.3), [], []
    for length in lengths:
        positions.append(json.loads(json.dumps(unbroken.position())))
        steps.append([row["input_ids"].tolist() for row in unbroken.take(25, length)])
    windows = {tuple(position["sources"][0]["window"]) for position in positions}
    assert any(epoch for epoch, _, _ in windows) and any(shard and record for _, shard, record in windows)
    for first, position in enumerate(positions):
        resumed = stream(sources, position, rate=0.3)
        for length, expected in list(zip(lengths, steps, strict=True))[first : first + 3]:
            assert [row["input_ids"].tolist() for row in resumed.take(25, length)] == expected


def test_a_position_of_5824aab_goes_on_with_that_releases_rows():
    position = {"taken": [3], "sources": [{"window": [0, 0, 0], "length": 16, "used": 3}]}
    rows = stream([corpora.source(corpora.documents(20))], position, rate=0.3).take(90, 16)
    assert zlib.crc32(str([row["input_ids"].tolist() for row in rows]).encode()) == 1584573338  # as it gave


def test_document_masks_take_memory_linear_in_the_length():
    model, length = tiny.model().train(), 600
    rows = [{"input_ids": tiny.tokens(sum(each)).numpy(), "seq_lengths": each} for each in ([400, 200], [300, 100])]
    with profile(record_shapes=True) as ops:
        model(**collate([*rows, {"input_ids": []}], True), logits_to_keep=1).loss.backward()
    shapes = {tuple(shape) for event in ops.events() for shape in event.input_shapes}
    assert any(length in shape for shape in shapes)
    assert not any(shape.count(length) > 1 for shape in shapes)


def test_masked_documents_are_scored_as_if_alone():
    model, documents = tiny.model(), [tiny.tokens(length, seed=length) for length in (5, 3, 6)]
    packed = [{"input_ids": np.concatenate(documents[:2]), "seq_lengths": [5, 3]}]
    packed.append({"input_ids": documents[2].numpy(), "seq_lengths": [6]})
    alone = sum(model(ids[None], labels=ids[None], num_items_in_batch=1).loss.item() for ids in documents)
    masked, unmasked = (collate(packed, mask) for mask in (True, False))
    assert model(**masked, num_items_in_batch=1).loss.item() == pytest.approx(alone)
    assert unmasked["labels"].ne(-100).sum(1).tolist() == [7, 5]
    assert unmasked["position_ids"][0].tolist() == list(range(8))


@pytest.mark.parametrize("streaming", [True, False])
def test_files_as_people_save_them_read_alike(tmp_path, streaming):
    texts = sorted(corpora.documents(5))
    lines = "".join(json.dumps({"text": text, "id": 1}, ensure_ascii=False) + "\n" for text in texts)
    (tmp_path / "parts").mkdir()
    for index, text in enumerate(texts):
        (tmp_path / "parts" / f"[{index}].txt").write_text(text, "utf-8-sig", newline="\r\n")
    (tmp_path / "a[1].jsonl").write_text(lines + "\n", "utf-8-sig", newline="\r\n")
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(lines.encode()))
    datasets.Dataset.from_dict({"text": [*texts, " "]}).to_parquet(tmp_path / "a.parquet")
    datasets.Dataset.from_dict({"Text": texts}).to_csv(tmp_path / "a.CSV", sep=";")
    for path in tmp_path.iterdir():
        assert sorted(text for text, _ in read_source(path, streaming=streaming).documents()) == texts
    for text in ("first", "edited"):
        (tmp_path / "a.txt").write_text(text)
        assert [text for text, _ in read_source(tmp_path / "a.txt", streaming=streaming).documents()] == [text]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b"", "is empty"),
        ("a.txt", b"caf\xe9", "line 1: this is not UTF-8"),
        ("a.jsonl", b'{"body": "x"}', "line 1: its columns are"),
        ("a.jsonl", b'{"text": "x"}\n{"text": ', "line 2: this is not valid JSON"),
        ("a.parquet", b"text", "cannot be read"),
        ("a.docx", b"text", "must end in one of"),
    ],
)
def test_a_bad_file_is_named(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=f"{name}.*{message}"):
        list(read_source(tmp_path / name).documents())


def test_ten_times_the_corpus_needs_the_same_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(packing, "WINDOW_TOKENS", 2**12)
    monkeypatch.setattr(packing, "_ENCODED_AT_ONCE", 2**12)
    peaks = []
    for copies in (1, 1, 10):  # the first run also imports
        (tmp_path / "a.txt").write_text("".join(corpora.documents(1000)) * copies)
        tracemalloc.start()
        stream([read_source(tmp_path / "a.txt", passage_characters=2**10)]).take(100, 64)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 1.2 * peaks[1]
