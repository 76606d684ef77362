"""Throughput and latency over HTTP, against `transformers serve` and our own `generate()`. Prints a Markdown table.

All clients start at once, each with a new prompt, and stream a greedy reply. Throughput is the replies' tokens over the
time until the last ends: the median of the runs. Latencies are pooled over the runs. In the second row of a side, one
long prompt arrives when every client has its first token. Each side warms up with the same load, on shorter replies.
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
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np
import torch
from harness import SHAPES, in_own_process, load, parser
from servers import servable, server, words
from tables import print_header, print_row

_EXPERTS = ("--expert-parallel", 2)
OURS = {
    "one process": (),
    "experts": _EXPERTS,
    "experts, overlap": (*_EXPERTS, "--overlap"),
}
PEERS = {
    "transformers fp32": ("--dtype", "float32"),
    "transformers bf16": ("--dtype", "bfloat16"),
    "transformers fp32, batching": ("--dtype", "float32", "--continuous-batching", "--cb-num-blocks", 64),
    "transformers bf16, batching": ("--dtype", "bfloat16", "--continuous-batching", "--cb-num-blocks", 64),
}
SIDES = ["generate", "split", *OURS, *PEERS]


@contextmanager
def serving(side: str, model: Path, delay: float) -> Iterator[str]:
    if side == "split":
        half = max(1, (os.cpu_count() or 1) // 2)
        with (
            server("mla-moe", model, "--prefill-only", threads=half) as prefill,
            server("mla-moe", model, "--prefill-url", prefill, threads=half) as url,
        ):
            yield url
    else:
        slowed = ("--dispatch-delay", delay) if side.startswith("experts") else ()
        with server("mla-moe" if side in OURS else "transformers", model, *(OURS | PEERS)[side], *slowed) as url:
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


async def wave(url: str, model: Path, args: argparse.Namespace, seed: int, reply: int, long: int) -> list[list[float]]:
    random, vocabulary = np.random.default_rng(seed), SHAPES[args.shape]["vocab_size"]
    lengths = [(args.prompt, reply)] * args.clients + [(long, 1)]
    *bodies, late = (
        {"model": str(model), "prompt": words(random, prompt, vocabulary), "max_tokens": tokens}
        for prompt, tokens in lengths
    )
    begun = [asyncio.Event() for _ in bodies]

    async def interrupt() -> None:
        if long:
            await asyncio.gather(*(event.wait() for event in begun))
            await ask(url, late, asyncio.Event())

    return (await asyncio.gather(*map(partial(ask, url), bodies, begun), interrupt()))[:-1]


def over_http(side: str, model: Path, args: argparse.Namespace) -> None:
    with serving(side, model, args.delay) as url:
        asyncio.run(wave(url, model, args, 0, 2, 0))
        for long in dict.fromkeys((0, args.long if side in ("one process", "split") else 0)):
            waves = [asyncio.run(wave(url, model, args, 1 + long + run, args.reply, long)) for run in range(args.runs)]
            seconds = statistics.median(max(map(max, each)) - min(map(min, each)) for each in waves)
            gaps = [1000 * np.diff(times) for each in waves for times in each]
            firsts, others = [own[0] for own in gaps], np.concatenate([own[1:] for own in gaps])
            latencies = (f"{np.percentile(each, share):,.0f}" for each in (firsts, others) for share in (50, 99))
            print_row([side, f"{long:,}" if long else "", f"{args.clients * args.reply / seconds:,.1f}", *latencies])


def generate_speed(folder: Path, args: argparse.Namespace) -> float:
    model, seconds = load("mla-moe", folder, "auto"), []
    for reply in (2, *[args.reply] * args.runs):
        prompts, started = torch.randint(3, model.config.vocab_size, (args.clients, args.prompt)), time.perf_counter()
        model.generate(prompts, attention_mask=torch.ones_like(prompts), max_new_tokens=reply, do_sample=False)
        seconds.append(time.perf_counter() - started)
    return args.clients * args.reply / statistics.median(seconds[1:])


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
        if side == "generate":
            print_row(["generate()", "", f"{in_own_process(generate_speed, model, args):,.1f}", *[""] * 4])
        else:
            over_http(side, model, args)


if __name__ == "__main__":
    main()
