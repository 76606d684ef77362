"""Drafting against plain decoding, through `generate()`, on the demo's model. Prints a Markdown table.

The ways take turns on each prompt, after a warm-up on other prompts. "Decoding" leaves the prefill out.
"""

import argparse
import copy
import json
from collections import Counter
from pathlib import Path
from typing import Any

import torch
from harness import Clock, load
from tables import print_header, print_row
from transformers import AutoTokenizer

from mla_moe.tokenization import encode_chats

OPEN_QUESTIONS = [
    "Write a short story about a lighthouse keeper.",
    "What should I cook for dinner tonight?",
    "Explain why the sky is blue.",
    "Give me some advice for a job interview.",
    "Describe a walk through a city in the rain.",
    "How do I learn to play the guitar?",
    "What makes a good friend?",
    "Plan a weekend in the mountains.",
]
WAYS = {"plain": {"use_mtp": False}, "default": {}, "forced": {"use_mtp": True}}
WARM_UP = 2


def compare(model: Any, batches: list[Any], longest: int) -> list[str]:
    tokens, decoding, whole, acceptances = 0, Counter(), Counter(), []
    for index, prompts in enumerate([*batches[-WARM_UP:], *batches[:-WARM_UP]]):
        texts = []
        for way, options in WAYS.items():
            clock, options = Clock(), options | {"return_dict_in_generate": way == "forced"}
            output = model.generate(**prompts, **options, do_sample=False, max_new_tokens=longest, streamer=clock)
            texts.append(getattr(output, "sequences", output).tolist())
            if index >= WARM_UP:
                decoding[way] += clock.times[-1] - clock.times[1]
                whole[way] += clock.times[-1] - clock.times[0]
        assert texts[0] == texts[1] == texts[2]
        if index >= WARM_UP:
            tokens += (len(clock.times) - 2) * len(texts[0])
            acceptances += [] if output.mtp_acceptance is None else [output.mtp_acceptance]
    gains = (
        decoding["plain"] / decoding["default"],
        whole["plain"] / whole["default"],
        decoding["plain"] / decoding["forced"],
    )
    return [
        f"{torch.tensor(acceptances).mean():.0%}",
        f"{tokens / decoding['plain']:.0f}",
        *(f"{g:.2f}x" for g in gains),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="the folder that mla-moe demo wrote")
    parser.add_argument("gsm8k", type=Path, help="GSM8K's test.jsonl")
    args = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(args.model)

    def batches(chats: list[Any], size: int = 1) -> list[Any]:
        chats = [chat if isinstance(chat, list) else [{"role": "user", "content": chat}] for chat in chats]
        return [encode_chats(tokenizer, chats[start : start + size]) for start in range(0, len(chats), size)]

    def column(file: Path, name: str) -> list[Any]:
        return [json.loads(line)[name] for line in file.read_text(encoding="utf-8").splitlines()]

    sums, maths = column(args.model / "held_out.jsonl", "prompt"), column(args.gsm8k, "question")
    print_header(["Prompts", "Weights", "Accepted", "Plain tokens/s", "Decoding", "Whole call", "use_mtp=True"])
    for dtype in ("float32", "bfloat16"):
        model = load("mla-moe", args.model, dtype)
        works = {"Held-out sums": batches(sums[:32]), "Held-out sums, batch 4": batches(sums[:32], 4)}
        if dtype == "bfloat16":
            works |= {"GSM8K": batches(maths[:8]), "Open-ended chat": batches(OPEN_QUESTIONS)}
        for name, prompts in works.items():  # a copy has no measurements from the other prompts
            print_row([name, dtype, *compare(copy.deepcopy(model), prompts, 96)])
    torch.manual_seed(0)
    for weight in model.model.mtp_parameters():
        weight.data.normal_(std=0.02)
    print_row(["Open-ended chat, random MTP weights", dtype, *compare(model, batches(OPEN_QUESTIONS), 96)])


if __name__ == "__main__":
    main()
