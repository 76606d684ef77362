"""The speed of a model from `mla-moe convert --data`, with its real routing on real text. Prints a Markdown table.

Each side has its own process. A figure is the median of `--runs` after a short warm-up, in tokens per second. Decoding
and prefill are timed as in decode.py, with no drafts, and LoRA as in train.py.
"""

import argparse
import statistics
from pathlib import Path

import torch
import train
from decode import times_of_generate, times_of_llama
from four_bit import quantized
from harness import gguf_file, in_own_process
from huggingface_hub import snapshot_download
from tables import print_header, print_row
from transformers import AutoTokenizer

NEW_TOKENS, WARM_UP_TOKENS = 32, 128


def speeds(side: str, source: Path, ids: list[int], runs: int) -> list[float]:
    def timed(prompt: list[int]) -> tuple[float, float]:
        if side == "llama.cpp":
            called, first, last = times_of_llama(source, prompt, NEW_TOKENS, len(ids))
        else:
            options = {"use_mtp": False} if side == "mla-moe" else {}
            called, first, last = times_of_generate(side, source, torch.tensor([prompt]), NEW_TOKENS, **options)
        return NEW_TOKENS / (last - first), len(prompt) / (first - called)

    timed(ids[:WARM_UP_TOKENS])
    return [statistics.median(column) for column in zip(*(timed(ids) for _ in range(runs)), strict=True)]


def main() -> None:
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("model", type=Path)
    options.add_argument("--source", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    options.add_argument("--text", type=Path, required=True, help="such as WikiText-2's test.txt")
    parts = ["source", "bf16", "Q4_K_M", "lora"]
    options.add_argument("--parts", nargs="+", choices=parts, default=parts)
    options.add_argument("--contexts", nargs="+", type=int, default=[512, 4096])
    options.add_argument("--runs", type=int, default=3)
    args = options.parse_args()
    ids = AutoTokenizer.from_pretrained(args.model).encode(args.text.read_text("utf-8")[:100_000], verbose=False)

    def show(work: str, peer: str, theirs: float, ours: float) -> None:
        print_row([work, peer, f"{theirs:,.1f}", f"{ours:,.1f}", f"{ours / theirs:.2f}x"])

    print_header(["Work", "Peer", "The peer", "mla-moe", "Faster"])
    for context in args.contexts:
        ours = {}
        for part in (part for part in args.parts if part != "lora"):
            model = quantized(args.model, part) if part == "Q4_K_M" else args.model
            if part == "source":
                side, file = (
                    "transformers",
                    Path(args.source if Path(args.source).is_dir() else snapshot_download(args.source)),
                )
            else:
                side, file = "llama.cpp", model if part == "Q4_K_M" else gguf_file(model)
            theirs = in_own_process(speeds, side, file, ids[:context], args.runs)
            ours[model] = ours.get(model) or in_own_process(speeds, "mla-moe", model, ids[:context], args.runs)
            for work, *pair in zip(("Decoding", "Prefill"), theirs, ours[model], strict=True):
                show(f"{work}, context {context:,}", f"{side}, {part}", *pair)
    if "lora" in args.parts:
        work = train.Work("", 1, 512, "bfloat16", lora=16, ids=tuple(ids))
        pair = (in_own_process(train.measure, side, args.model, work, "cpu")[0] for side in ("transformers", "mla-moe"))
        show("LoRA, a row of 512", "TRL", *pair)


if __name__ == "__main__":
    main()
