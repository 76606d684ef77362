"""The two fits of `mla-moe convert`: latent attention on `--data`, and with `--mtp` a draft module."""

import time
from collections.abc import Iterator
from pathlib import Path

from mla_moe.hub_upload import FitSettings, convert_fitted
from mla_moe.tokenization import ChatEncoder, load_tokenizer
from mla_moe.trainers.data import Records
from mla_moe.trainers.data.formats import PLAIN, ending
from mla_moe.trainers.data.locations import files_of, is_on_hub
from mla_moe.trainers.data.text import lines

_PASSAGE_CHARACTERS = 2**16


def _texts(data: str, source: str) -> Iterator[str]:
    """Plain text as it stands, other documents with an end each, and chats in the source's template."""
    if not is_on_hub(data) and all(ending(file) in PLAIN for file in files_of(data)):
        yield from (passage for file in files_of(data) for passage in lines(file, _PASSAGE_CHARACTERS))
        return
    tokenizer = load_tokenizer(source)
    for record in Records(data, "sft"):
        parts = [record[name] for name in ("text", "messages", "prompt", "completion") if name in record]
        if not parts:
            raise ValueError(f"{data} has records of {', '.join(record)}, and a fit needs text or chats.")
        if isinstance(parts[0], str):
            yield "".join(parts) + (tokenizer.eos_token or "\n\n")
        elif tokenizer.chat_template:
            yield ChatEncoder(tokenizer)((turn for part in parts for turn in part), record.get("tools")).text
        else:
            raise ValueError(f"{data} holds chats, and {source} has no chat template.")


def fit_attention(source: str, output: Path, data: str, overwrite: bool, **settings: int) -> None:
    started = time.monotonic()
    print(convert_fitted(source, output, _texts(data, source), FitSettings(**settings), overwrite))
    print(f"Wrote {output} in {time.monotonic() - started:,.0f} s.")
