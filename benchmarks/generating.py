"""What else a user waits for on a CPU: the kernels' start, sampling over a real vocabulary, and a very long prompt."""

import argparse
import os
import resource
import statistics
import tempfile
import time
from pathlib import Path

import torch
from harness import BEST_DTYPES, Clock, checkpoint, in_own_process, load, number_tokenizer, parser
from transformers import pipeline

NEW_TOKENS = 64


def first_tokens(folder: Path, context: int, calls: int) -> tuple[list[float], float]:
    """Seconds for each call, which makes two tokens so as to need every kernel, and the peak in GiB."""
    model, seconds = load("mla-moe", folder, "bfloat16"), []
    prompt = torch.randint(3, model.config.vocab_size, (1, context), generator=torch.manual_seed(0))
    for _ in range(calls):
        start = time.perf_counter()
        model.generate(prompt, max_new_tokens=2, do_sample=False, eos_token_id=None)
        seconds.append(time.perf_counter() - start)
    return seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def start(args: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as cache:
        os.environ["NUMBA_CACHE_DIR"] = cache
        for state in ("compiled now", "read from disk"):
            (first, warm), _ = in_own_process(first_tokens, checkpoint("small", args.models), 128, 2)
            print(f"Kernels {state}: the first call takes {first - warm:.1f} s more than the second.", flush=True)
        del os.environ["NUMBA_CACHE_DIR"]


def long_prompt(args: argparse.Namespace) -> None:
    (seconds,), peak = in_own_process(first_tokens, checkpoint("small", args.models), 65536, 1)
    print(f"A prompt of 65,536 tokens takes {seconds:.0f} s, and the process peaks at {peak:.2f} GiB.")


def sampling_speeds(side: str, folder: Path, settings: list[dict]) -> list[float]:
    model = load(side, folder, BEST_DTYPES[side])
    write = pipeline("text-generation", model, tokenizer=number_tokenizer(model.config.vocab_size))
    prompt, speeds = " ".join(map(str, range(3, 131))), []
    for options in settings:
        clocks = [Clock() for _ in range(4)]
        for clock in clocks:
            write(prompt, max_new_tokens=NEW_TOKENS + 1, eos_token_id=None, streamer=clock, **options)
        speeds.append(statistics.median(NEW_TOKENS / (each.times[-1] - each.times[1]) for each in clocks[1:]))
    return speeds


def sampling(args: argparse.Namespace) -> None:
    top_p = {"do_sample": True, "temperature": 0.6, "top_p": 0.95}
    settings = {"greedy": {"do_sample": False}, "top-p": top_p | {"top_k": 0}, "top-p after top-k 50": top_p}
    folder = checkpoint("real-vocabulary", args.models)
    peer, ours = (
        in_own_process(sampling_speeds, side, folder, [*settings.values()]) for side in ("transformers", "mla-moe")
    )
    for name, theirs, own in zip(settings, peer, ours, strict=True):
        print(f"pipeline(), {name}: {own:.0f} tokens/s, against transformers' {theirs:.0f} ({own / theirs:.1f}x).")


def main() -> None:
    works = {"start": start, "sampling": sampling, "long-prompt": long_prompt}
    options = parser(__doc__)
    options.add_argument("--works", nargs="+", choices=works, default=works)
    args = options.parse_args()
    for name in args.works:
        works[name](args)


if __name__ == "__main__":
    main()
