"""The load of serve.py as one batch, with no server: through `generate()`, and through llama.cpp's `llama_decode`."""

import argparse
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from harness import BEST_DTYPES, SHAPES, Clock, load

BATCHED = {"generate": "mla-moe", "transformers generate": "transformers", "llama.cpp": None}


def _generate(model: Any, prompts: torch.Tensor, reply: int) -> list[list[float]]:
    options = {"max_new_tokens": reply, "do_sample": False, "eos_token_id": None, "streamer": (clock := Clock())}
    model.generate(prompts, attention_mask=torch.ones_like(prompts), **options)
    return [clock.times] * len(prompts)


class _LlamaBatch:
    """A sequence for each client, as in llama.cpp's own batched example. Sampling is NumPy's argmax."""

    def __init__(self, file: Path, args: argparse.Namespace) -> None:
        import llama_cpp

        self.llama, self.vocabulary = llama_cpp, SHAPES[args.shape]["vocab_size"]
        self.model = llama_cpp.Llama(str(file), n_ctx=32, verbose=False)
        settings = llama_cpp.llama_context_default_params()
        settings.n_seq_max, settings.n_ctx = args.clients, args.clients * (args.prompt + args.reply)
        settings.n_batch, settings.kv_unified = max(args.prompt, args.clients), False
        settings.n_threads = settings.n_threads_batch = torch.get_num_threads()
        settings.flash_attn_type = llama_cpp.LLAMA_FLASH_ATTN_TYPE_ENABLED  # its faster setting
        self.context = llama_cpp.llama_init_from_model(self.model.model, settings)
        self.batch = llama_cpp.llama_batch_init(settings.n_batch, 0, 1)

    def _next_tokens(self, entries: list[tuple[int, int, int]], wanted: range) -> list[int]:
        """Each entry is a sequence, a position and a token. Returns the likeliest token after each `wanted` one."""
        batch = self.batch
        batch.n_tokens = len(entries)
        for at, (sequence, position, token) in enumerate(entries):
            batch.token[at], batch.pos[at], batch.logits[at] = token, position, at in wanted
            batch.n_seq_id[at], batch.seq_id[at][0] = 1, sequence
        if status := self.llama.llama_decode(self.context, batch):
            raise RuntimeError(f"llama_decode returned {status}.")
        logits = np.ctypeslib.as_array(self.llama.llama_get_logits(self.context), (len(wanted), self.vocabulary))
        return logits.argmax(1).tolist()

    def __call__(self, prompts: torch.Tensor, reply: int) -> list[list[float]]:
        self.llama.llama_memory_clear(self.llama.llama_get_memory(self.context), False)
        (clients, length), started, tokens, times = prompts.shape, time.perf_counter(), [], []
        for sequence, prompt in enumerate(prompts.tolist()):
            tokens += self._next_tokens([(sequence, *each) for each in enumerate(prompt)], range(length - 1, length))
            times.append([started, time.perf_counter()])
        for position in range(length, length + reply - 1):
            tokens = self._next_tokens([(at, position, token) for at, token in enumerate(tokens)], range(clients))
            times = [[*own, time.perf_counter()] for own in times]
        return times


def batched_waves(side: str, source: Path, args: argparse.Namespace) -> list[list[list[float]]]:
    """For each run and client: when it began, and when each token came."""
    library = BATCHED[side]
    run: Callable[[torch.Tensor, int], list[list[float]]] = (
        partial(_generate, load(library, source, BEST_DTYPES[library])) if library else _LlamaBatch(source, args)
    )
    shape, generator = (args.clients, args.prompt), torch.manual_seed(0)
    replies = (2, *[args.reply] * args.runs)
    return [run(torch.randint(3, SHAPES[args.shape]["vocab_size"], shape, generator=generator), n) for n in replies][1:]
