"""Tokens per second through `generate()`, against stock transformers. Prints a Markdown table.

Each side runs in its own process, warms up with the same call, and reports the median of three. Decoding is timed from
the first new token to the last, and prefill from the call to the first.
"""

import argparse
import statistics
import sys
import time
from pathlib import Path

import torch
from harness import SHAPES, in_own_process, load, parser, print_header, print_row, source_for

RUNS = 3
# Two settings of the peer, then ours. "static" is a static cache, with which transformers compiles its step.
SIDES = {
    "cpu": [(side, dtype) for side in ("transformers", "mla-moe") for dtype in ("float32", "bfloat16")],
    "cuda": [("transformers", "eager"), ("transformers", "static"), ("mla-moe", "default")],
}
DEFAULTS = {
    "cpu": {"shapes": ["small", "lite", "untuned"], "contexts": [128, 4096], "new_tokens": 32},
    "cuda": {"shapes": ["moonlight"], "contexts": [128, 32000], "new_tokens": 256},
}


class Clock:
    """A streamer that notes when each step's tokens arrive."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, _: torch.Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def measure(side: str, source: Path | str, mode: str, args: argparse.Namespace) -> list[tuple[float, float]]:
    """Decode and prefill speed at each context."""
    model = load(side, source, mode)
    speeds = []
    for context in args.contexts:
        prompts = torch.randint(3, model.config.vocab_size, (args.batch, context), generator=torch.manual_seed(0))
        prompts = prompts.to(model.device)
        decode, prefill = [], []
        for _ in range(1 + RUNS):
            clock = Clock()
            options = {"max_new_tokens": args.new_tokens + 1, "do_sample": False, "eos_token_id": None}
            if mode == "static":
                options["cache_implementation"] = "static"
            model.generate(prompts, attention_mask=torch.ones_like(prompts), streamer=clock, **options)
            called, first, *_, last = clock.times
            decode.append(args.batch * args.new_tokens / (last - first))
            prefill.append(prompts.numel() / (first - called))
        speeds.append((statistics.median(decode[1:]), statistics.median(prefill[1:])))
        print(f"{side} {mode}, context {context}: {speeds[-1][0]:.1f} tokens/s", file=sys.stderr, flush=True)
    return speeds


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--shapes", nargs="+", choices=SHAPES)
    options.add_argument("--contexts", nargs="+", type=int)
    options.add_argument("--batch", type=int, default=1)
    options.add_argument("--new-tokens", type=int)
    options.set_defaults(**DEFAULTS[options.parse_args().device])
    args = options.parse_args()

    sides = SIDES[args.device]
    print_header(["Work", "Shape", "Context", *map(" ".join, sides), f"Over {sides[0][1]}", "Over the best"])
    for shape in args.shapes:
        results = [in_own_process(measure, side, source_for(shape, args), mode, args) for side, mode in sides]
        for column, work in enumerate(("decode", "prefill")):
            for row, context in enumerate(args.contexts):
                speeds = [result[row][column] for result in results]
                ratios = f"{speeds[-1] / speeds[0]:.1f}x", f"{speeds[-1] / max(speeds[:2]):.1f}x"
                print_row([work, shape, f"{context:,}", *(f"{speed:,.1f}" for speed in speeds), *ratios])


if __name__ == "__main__":
    main()
