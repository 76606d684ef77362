"""Tokens per second through `generate()`, against stock transformers. Prints a Markdown table.

Each side runs in its own process, warms up with the same call, and reports the median of three. Decoding is timed from
the first new token to the last, and prefill from the call to the first.
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import torch
from harness import SHAPES, checkpoint, in_own_process, load, print_header, print_row

RUNS = 3


class Clock:
    """A streamer that notes when each step's tokens arrive."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, _: torch.Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def measure(side: str, source: Path | str, dtype: str, args: argparse.Namespace) -> list[tuple[float, float]]:
    """Decode and prefill speed at each context."""
    model = load(side, source, dtype)
    speeds = []
    for context in args.contexts:
        prompts = torch.randint(3, model.config.vocab_size, (args.batch, context), generator=torch.manual_seed(0))
        prompts = prompts.to(model.device)
        decode, prefill = [], []
        for _ in range(1 + RUNS):
            clock = Clock()
            options = {"max_new_tokens": args.new_tokens + 1, "do_sample": False, "eos_token_id": None}
            model.generate(prompts, attention_mask=torch.ones_like(prompts), streamer=clock, **options)
            called, first, *_, last = clock.times
            decode.append(args.batch * args.new_tokens / (last - first))
            prefill.append(prompts.numel() / (first - called))
        speeds.append((statistics.median(decode[1:]), statistics.median(prefill[1:])))
    return speeds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", default=["small", "lite", "untuned"], choices=SHAPES)
    parser.add_argument("--contexts", nargs="+", type=int, default=[128, 4096])
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--new-tokens", type=int, default=32)
    parser.add_argument("--models", type=Path, default=Path(tempfile.gettempdir(), "mla-moe-benchmarks"))
    args = parser.parse_args()

    sides = [(side, dtype) for side in ("transformers", "mla-moe") for dtype in ("float32", "bfloat16")]
    names = [f"{side} {dtype}" for side, dtype in sides]
    print_header(["Work", "Shape", "Context", *names, "Over float32", "Over the best"])
    for shape in args.shapes:
        source = checkpoint(shape, args.models)
        results = [in_own_process(measure, side, source, dtype, args) for side, dtype in sides]
        for column, work in enumerate(("decode", "prefill")):
            for row, context in enumerate(args.contexts):
                *stock, _, ours = speeds = [result[row][column] for result in results]
                ratios = f"{ours / stock[0]:.1f}x", f"{ours / max(stock):.1f}x"
                print_row([work, shape, f"{context:,}", *(f"{speed:,.1f}" for speed in speeds), *ratios])


if __name__ == "__main__":
    main()
