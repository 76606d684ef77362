"""What the training benchmarks share: quiet runs on token ids, and their time and memory."""

import resource
import statistics
import time
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
from harness import in_own_process
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast, PrinterCallback, Trainer, TrainerCallback

QUIET = {"save_strategy": "no", "disable_tqdm": True}
PLAIN_CPU = QUIET | {"use_cpu": True, "bf16": False, "activation_checkpointing": False}
COMPARISON = ["TRL seconds", "Ours", "Faster", "TRL GiB", "Ours", "Smaller"]


def plain_arguments(on_gpu: bool) -> dict[str, Any]:
    return PLAIN_CPU | {"use_cpu": not on_gpu, "bf16": on_gpu}


def compared_with_trl(measure: Callable[..., tuple[float, float]], *args: Any) -> list[str]:
    """The cells of `COMPARISON`. `measure(side, *args)` gives a step's seconds and GiB, in a process of its own."""
    (peer, peer_memory), (own, memory) = (in_own_process(measure, side, *args) for side in ("transformers", "mla-moe"))
    times = f"{peer:.1f}", f"{own:.1f}", f"{peer / own:.1f}x"
    return [*times, f"{peer_memory:.1f}", f"{memory:.1f}", f"{peer_memory / memory:.1f}x"]


def train_quietly(trainer: Trainer) -> None:
    trainer.remove_callback(PrinterCallback)
    trainer.train()


def bare_tokenizer() -> PreTrainedTokenizerFast:
    """For rows that are token ids already."""
    vocabulary = Tokenizer(models.BPE({"<s>": 0, "</s>": 1, "<pad>": 2}, []))
    return PreTrainedTokenizerFast(tokenizer_object=vocabulary, eos_token="</s>", pad_token="<pad>")


def peak_resident_gib() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


class Meter(TrainerCallback):
    def __init__(self, on_gpu: bool) -> None:
        self.on_gpu = on_gpu
        self.ends: list[float] = []
        self.resting = self.activations = 0

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        if self.on_gpu:
            torch.cuda.reset_peak_memory_stats()
            self.resting = torch.cuda.memory_allocated()

    def on_pre_optimizer_step(self, *_: Any, **__: Any) -> None:
        if self.on_gpu:
            self.activations = torch.cuda.max_memory_allocated() - self.resting

    def on_step_end(self, *_: Any, **__: Any) -> None:
        if self.on_gpu:
            torch.cuda.synchronize()
        self.ends.append(time.perf_counter())

    def median_step(self, warm_up: int = 1) -> float:
        """In seconds."""
        return statistics.median(end - start for start, end in pairwise(self.ends[warm_up - 1 :]))

    def gib(self) -> float:
        """On a GPU the activations, and on a CPU the whole process's peak."""
        return self.activations / 2**30 if self.on_gpu else peak_resident_gib()
