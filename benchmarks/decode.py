"""Tokens per second through greedy `generate()`, against transformers and llama.cpp. Prints a Markdown table.

Each side has its own process, and they take turns. A figure is the median of three runs after a warm-up. Decoding is
timed from the first new token to the last, and prefill from the call to the first. llama.cpp is timed if
llama-cpp-python is installed, on a GGUF file that we write from the same weights.
"""

import functools
import statistics
import time
from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from harness import BEST_DTYPES, SHAPES, Clock, gguf_file, load, own_process, parser, source_for
from limits import limits
from tables import print_header, print_row

RUNS = 3
# The peers at their best settings, then ours. "static" is a static cache, with which transformers compiles its step.
# "mla-moe cuda" is our back end of that name.
SIDES = {
    "cpu": ["transformers", "llama.cpp", "mla-moe"],
    "cuda": ["transformers", "transformers static", "mla-moe cuda", "mla-moe"],
}
DEFAULTS = {
    "cpu": {"shapes": ["small", "lite", "untuned"], "contexts": [128, 512, 4096], "new_tokens": 32},
    "cuda": {"shapes": ["moonlight"], "contexts": [128, 32000], "new_tokens": 256},
}


@functools.cache
def model_of(side: str, source: Path | str) -> Any:
    if isinstance(source, Path) and source.suffix == ".gguf":
        return load(side, source.parent, BEST_DTYPES[side], gguf_file=source.name)
    return load(side, source, BEST_DTYPES[side])


def times_of_generate(
    side: str, source: Path | str, prompts: torch.Tensor, new_tokens: int, **options: Any
) -> list[float]:
    model, clock = model_of(side.split()[0], source), Clock()
    generate = model.generate
    if side == "mla-moe cuda":
        from mla_moe import use_backend

        generate = use_backend("cuda")(generate)
    options |= {"max_new_tokens": new_tokens + 1, "do_sample": False, "eos_token_id": None, "streamer": clock}
    options |= {"cache_implementation": "static"} if side.endswith("static") else {}
    generate(prompts.to(model.device), attention_mask=torch.ones_like(prompts, device=model.device), **options)
    return [clock.times[0], clock.times[1], clock.times[-1]]


@functools.lru_cache(1)
def llama_of(source: Path, positions: int, **options: Any) -> Any:
    from llama_cpp import Llama

    threads = {"n_threads": torch.get_num_threads(), "n_threads_batch": torch.get_num_threads()}
    file = source / "bf16.gguf" if source.is_dir() else source
    return Llama(str(file), n_ctx=positions, flash_attn=True, verbose=False, **threads, **options)


def times_of_llama(source: Path, prompt: list[int], new_tokens: int, room: int = 0) -> list[float]:
    """It is fed given tokens, so its time holds no sampling."""
    model, times = llama_of(source, max(room, len(prompt)) + new_tokens), []
    model.reset()
    for calls in ([], [prompt], [[token] for token in prompt[:new_tokens]]):
        for tokens in calls:
            model.eval(tokens)
        times.append(time.perf_counter())
    return times


def measure(side: str, source: Any, shape: tuple[int, int], vocabulary: int, new_tokens: int) -> tuple[float, float]:
    """Decode and prefill speed."""
    prompts = torch.randint(3, vocabulary, shape, generator=torch.manual_seed(0))
    if side == "llama.cpp":
        called, first, last = times_of_llama(source, prompts[0].tolist(), new_tokens)
    else:
        called, first, last = times_of_generate(side, source, prompts, new_tokens)
    return len(prompts) * new_tokens / (last - first), prompts.numel() / (first - called)


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--shapes", nargs="+", choices=SHAPES)
    options.add_argument("--contexts", nargs="+", type=int)
    options.add_argument("--batch", type=int, default=1)
    options.add_argument("--new-tokens", type=int)
    options.add_argument("--without", nargs="+", default=[], help="peers to leave out")
    options.set_defaults(**DEFAULTS[options.parse_args().device])
    args = options.parse_args()

    *peers, ours = SIDES[args.device]
    print_header(["Work", "Shape", "Context", *peers, ours, *(f"Over {peer}" for peer in peers), "Of the limit"])
    for name in args.shapes:
        source, fields = source_for(name, args), SHAPES[name]
        sides = [side for side in SIDES[args.device] if side not in args.without]
        if "llama.cpp" in sides and (args.batch > 1 or not find_spec("llama_cpp")):
            sides.remove("llama.cpp")
        if "llama.cpp" in sides:
            gguf_file(Path(source))
        with ExitStack() as stack:
            processes = {side: stack.enter_context(own_process()) for side in sides}
            for context in args.contexts:
                work = source, (args.batch, context), fields["vocab_size"], args.new_tokens
                runs, bounds = [], []
                for _ in range(1 + RUNS):
                    runs.append({side: processes[side].submit(measure, side, *work).result() for side in sides})
                    bounds += [limits(fields, args.batch, context)] if args.device == "cpu" else []
                for column, kind in enumerate(("decode", "prefill")):
                    speeds = {side: statistics.median(run[side][column] for run in runs[1:]) for side in sides}
                    cells = [f"{speeds[side]:,.1f}" if side in sides else "" for side in (*peers, ours)]
                    cells += [f"{speeds[ours] / speeds[peer]:.2f}x" if peer in sides else "" for peer in peers]
                    cells += [f"{speeds[ours] / max(bound[column] for bound in bounds):.0%}" if bounds else ""]
                    print_row([kind + f", batch {args.batch}" * (args.batch > 1), name, f"{context:,}", *cells])


if __name__ == "__main__":
    main()
