"""Throughput and latency over HTTP, against llama.cpp and transformers. Prints a Markdown table.

All clients start at once, each with a new prompt, and stream a greedy reply. Throughput is the replies' tokens over the
time until the last ends: the median of the runs. Latencies are pooled over the runs. In the second row of a side, one
long prompt arrives when every client has its first token. Each side warms up with the same load, on shorter replies.

The sides of batched.py have no server: they take the whole load as one batch, in their own process.
"""

import argparse
import asyncio
import json
import os
import statistics
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from importlib.util import find_spec
from itertools import cycle
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np
from batched import BATCHED, batched_waves
from harness import SHAPES, checkpoint, gguf_file, in_own_process, parser
from servers import adapters_for, servable, server, words
from tables import print_header, print_row

_EXPERTS = ("--expert-parallel", 2)
OURS = {
    "one process": (),
    "four adapters": (),
    "experts": _EXPERTS,
    "experts, overlap": (*_EXPERTS, "--overlap"),
}
PEERS = {
    "transformers fp32": ("--dtype", "float32"),
    "transformers bf16": ("--dtype", "bfloat16"),
    "transformers fp32, batching": ("--dtype", "float32", "--continuous-batching", "--cb-num-blocks", 64),
    "transformers bf16, batching": ("--dtype", "bfloat16", "--continuous-batching", "--cb-num-blocks", 64),
}
SIDES = [*BATCHED, "split", *OURS, *PEERS]


@contextmanager
def serving(side: str, model: Path, delay: float, adapters: list[Path]) -> Iterator[str]:
    if side == "split":
        half = max(1, (os.cpu_count() or 1) // 2)
        with (
            server("mla-moe", model, "--prefill-only", threads=half) as prefill,
            server("mla-moe", model, "--prefill-url", prefill, threads=half) as url,
        ):
            yield url
    else:
        slowed = ("--dispatch-delay", delay) if side.startswith("experts") else ()
        flags = *(OURS | PEERS)[side], *slowed, *(f"--adapter={each}={each}" for each in adapters)
        with server("mla-moe" if side in OURS else "transformers", model, *flags) as url:
            yield url


async def ask(url: str, body: dict[str, object], begun: asyncio.Event) -> list[float]:
    """When the request left, and when each piece of its reply came. A bare socket, to spare the cores."""
    times, text, address = [time.perf_counter()], "", urlsplit(url)
    content = json.dumps(body | {"temperature": 0, "stream": True})
    head = f"Host: {address.netloc}\r\nContent-Type: application/json\r\nContent-Length: {len(content)}"
    reader, writer = await asyncio.open_connection(address.hostname, address.port)
    writer.write(f"POST /v1/completions HTTP/1.1\r\nConnection: close\r\n{head}\r\n\r\n{content}".encode())
    async for line in reader:
        if line.startswith(b"data: {") and (piece := json.loads(line[6:])["choices"][0]["text"]):
            times.append(time.perf_counter())
            text += piece
            begun.set()
    writer.close()
    if text.count("w") != body["max_tokens"]:
        raise RuntimeError(f"A reply has {text.count('w')} tokens, not {body['max_tokens']}.")
    return times


async def wave(
    url: str, models: list[Path], args: argparse.Namespace, seed: int, reply: int, long: int
) -> list[list[float]]:
    """The clients take turns among the `models`."""
    random, vocabulary = np.random.default_rng(seed), SHAPES[args.shape]["vocab_size"]
    lengths = [(args.prompt, reply)] * args.clients + [(long, 1)]
    *bodies, late = (
        {"model": str(model), "prompt": words(random, prompt, vocabulary), "max_tokens": tokens}
        for model, (prompt, tokens) in zip(cycle(models), lengths)
    )
    begun = [asyncio.Event() for _ in bodies]

    async def interrupt() -> None:
        if long:
            await asyncio.gather(*(event.wait() for event in begun))
            await ask(url, late, asyncio.Event())

    return (await asyncio.gather(*map(partial(ask, url), bodies, begun), interrupt()))[:-1]


def report(side: str, long: int, waves: list[list[list[float]]], args: argparse.Namespace) -> None:
    speeds = [args.clients * args.reply / (max(map(max, each)) - min(map(min, each))) for each in waves]
    gaps = [1000 * np.diff(times) for each in waves for times in each]
    firsts, others = [own[0] for own in gaps], np.concatenate([own[1:] for own in gaps])
    latencies = (f"{np.percentile(each, share):,.0f}" for each in (firsts, others) for share in (50, 99))
    speed = f"{statistics.median(speeds):,.1f} ({min(speeds):,.1f} to {max(speeds):,.1f})"
    print_row([side, f"{long:,}" if long else "", speed, *latencies])


def over_http(side: str, model: Path, args: argparse.Namespace) -> None:
    adapters = adapters_for(model, 4) if side == "four adapters" else []
    with serving(side, model, args.delay, adapters) as url:
        load = partial(wave, url, adapters or [model], args)
        asyncio.run(load(0, 2, 0))
        for long in dict.fromkeys((0, args.long if side in ("one process", "split") else 0)):
            report(side, long, [asyncio.run(load(1 + long + run, args.reply, long)) for run in range(args.runs)], args)


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--shape", choices=SHAPES, default="small")
    options.add_argument("--sides", nargs="+", choices=SIDES, default=SIDES)
    for name, default in {"clients": 16, "prompt": 512, "reply": 128, "long": 4096, "runs": 3}.items():
        options.add_argument(f"--{name}", type=int, default=default)
    options.add_argument("--delay", type=float, default=0, help="seconds that each dispatch and combine lasts")
    args = options.parse_args()

    model = servable(args.shape, args.models)
    latencies = (f"{kind} token, {share} (ms)" for kind in ("First", "Next") for share in ("p50", "p99"))
    print_header(["Side", "Long prompt", "Tokens per second", *latencies])
    for side in args.sides:
        if side == "llama.cpp" and not find_spec("llama_cpp"):
            continue
        if side in BATCHED:
            source = checkpoint(args.shape, args.models)
            source = gguf_file(source) if side == "llama.cpp" else source
            report(side, 0, in_own_process(batched_waves, side, source, args), args)
        else:
            over_http(side, model, args)


if __name__ == "__main__":
    main()
