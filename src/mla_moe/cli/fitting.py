"""The two fits of `mla-moe convert`: latent attention on `--data`, and with `--mtp` a draft module."""

import time
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

from mla_moe.configuration.gguf_header import is_gguf_path
from mla_moe.configuration.quantization import settings_of
from mla_moe.configuration.record import write_record
from mla_moe.hub_upload import FitSettings, convert_fitted, model_folder
from mla_moe.hub_upload.convert.source import Source
from mla_moe.hub_upload.fitting.attend import best_device
from mla_moe.hub_upload.fitting.own_text import own_requests
from mla_moe.tokenization import ChatEncoder, load_tokenizer
from mla_moe.trainers.data import Records
from mla_moe.trainers.data.formats import PLAIN, ending
from mla_moe.trainers.data.locations import files_of, is_on_hub
from mla_moe.trainers.data.text import lines
from mla_moe.trainers.draft_training import fit_drafts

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


def fit_mtp(
    name: str, output: Path, data: str | None, overwrite: bool, own_texts: int = 768, steps: int = 1200
) -> None:
    """The prompts are the first `own_texts` of `data`, or else the model writes them."""
    started, source, tokenizer = time.monotonic(), Source(name), load_tokenizer(name)
    if source.is_adapter or is_gguf_path(name) or settings_of(source.config):
        raise ValueError(f"--mtp takes a folder of unquantised weights. Convert {name} with --to bf16 first.")
    if not tokenizer.chat_template:
        raise ValueError(f"--mtp fits replies, and {name} has no chat template. Use `mla-moe sft --mtp_only`.")
    if min(own_texts, steps) < 1:
        raise ValueError("--mtp needs --own-texts and --steps of at least 1.")
    prompts = [record["prompt"] for record in islice(Records(data, "grpo"), own_texts)] if data else []
    with model_folder(output, overwrite) as staging:
        torch.manual_seed(0)
        dtype = torch.bfloat16 if source.config.dtype == torch.bfloat16 else torch.float32
        model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype, device_map=best_device())
        prompts = prompts or own_requests(model, tokenizer, own_texts)
        if not model.config.num_nextn_predict_layers:
            model.base_model.add_mtp_module()
        chats = [[{"role": "user", "content": each}] if isinstance(each, str) else each for each in prompts]
        fit_drafts(model, tokenizer, chats, steps)
        model.save_pretrained(staging)
        source.copy_other_files(staging)
        write_record(staging, name)
    print(f"Wrote {output} in {time.monotonic() - started:,.0f} s, with an MTP module for {len(chats):,} replies.")
