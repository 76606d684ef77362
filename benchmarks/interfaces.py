"""Milliseconds for each way of using a model, without and with `import mla_moe`. Prints a Markdown table.

Each side has its own process and its best dtype, and they take turns. A figure is the median of three runs after a
warm-up. The rows of a batch have mixed lengths, up to the one that is given.
"""

import gc
import statistics
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import interfaces_calls as calls
import transformers as hf
from harness import BEST_DTYPES, checkpoint, in_own_process, load, own_process, parser
from tables import print_header, print_row

RUNS = 3
_LEAST_SECONDS = 0.1  # a shorter call is repeated within a run


class Input(NamedTuple):
    shape: str
    rows: int = 0
    tokens: int = 0
    new_tokens: int = 0

    def __str__(self) -> str:
        new = f" + {self.new_tokens}" if self.new_tokens else ""
        return f"{self.shape}, {self.rows} x {self.tokens:,}{new}" if self.rows else self.shape


_FILES = [Input("small"), Input("lite")]
_PASSES = [Input("tiny", 1, 9), Input("small", 1, 1), Input("small", 1, 9), Input("untuned", 1, 700)]
_BATCHES = [Input("small", 2, 20), Input("untuned", 6, 150)]
_WRITING = [Input("small", 1, 12, 8), Input("untuned", 1, 200, 24)]
_STEPS = [Input("small", 1, 24), Input("small", 3, 160)]
_PENALTIES = {"do_sample": True, "top_p": 0.9, "repetition_penalty": 1.2, "no_repeat_ngram_size": 3}
CASES: dict[str, tuple[Callable[[calls.Job], calls.Call], list[Input]]] = {
    "load": (calls.loading, [Input("tiny"), *_FILES]),
    "load-as-fp32": (partial(calls.loading, dtype="float32"), _FILES),
    "load-fp8": (calls.loading, [Input("small-blocks-fp8"), Input("lite-blocks-fp8")]),
    "save": (calls.saving, [Input("small"), Input("untuned")]),
    "forward": (calls.forward, [*_PASSES, _BATCHES[1]]),
    "forward-labels": (partial(calls.forward, labels=True), _BATCHES),
    "forward-gradients": (partial(calls.forward, gradients=True), _PASSES),
    "backward": (calls.backward, [Input("tiny", 2, 20), *_BATCHES]),
    "backward-packed": (calls.packed_backward, [_BATCHES[0], Input("small", 8, 200)]),
    "own-loop": (calls.own_loop, [Input("tiny", 1, 9, 24), *_WRITING]),
    "generate": (calls.generating, [Input("tiny", 1, 9, 1), Input("tiny", 1, 9, 24), Input("small", 1, 12, 2)]),
    "generate-batch": (calls.generating, [Input("small", 3, 20, 8), Input("untuned", 9, 100, 8)]),
    "beams": (partial(calls.generating, num_beams=4), [_WRITING[0], Input("untuned", 1, 100, 12)]),
    "samples": (
        partial(calls.generating, do_sample=True, num_return_sequences=4),
        [_WRITING[0], Input("untuned", 1, 100, 12)],
    ),
    "penalties": (partial(calls.generating, **_PENALTIES), _WRITING),
    "streamer": (calls.streaming, _WRITING),
    "lora": (calls.with_adapter, [Input("small", 1, 12, 8), Input("small", 4, 200, 16)]),
    "pipeline-chat": (calls.chat_pipeline, [_WRITING[0], Input("untuned", 6, 100, 8)]),
    "pipeline-classify": (
        partial(calls.encoder_pipeline, task="text-classification", auto_class=hf.AutoModelForSequenceClassification),
        _BATCHES,
    ),
    "pipeline-features": (
        partial(calls.encoder_pipeline, task="feature-extraction", auto_class=hf.AutoModel),
        _BATCHES,
    ),
    "score-text": (calls.scoring, [Input("small", 2, 20), Input("untuned", 4, 300)]),
    "trainer": (partial(calls.training, kind="plain"), _STEPS),
    "trl-dpo": (partial(calls.training, kind="dpo"), [_STEPS[0], Input("small", 2, 128)]),
    "trl-reward": (partial(calls.training, kind="reward"), [_STEPS[0], Input("small", 2, 128)]),
}
_prepared: list[calls.Call] = []


def prepare(name: str, job: calls.Job) -> None:
    _prepared.clear()
    gc.collect()
    _prepared.append(CASES[name][0](job))


def run() -> float:
    times: list[float] = []
    while sum(times) < _LEAST_SECONDS:
        times.append(calls.seconds_of(_prepared[0]))
    return statistics.mean(times)


def _write_fp8(source: Path, folder: Path) -> None:
    load("mla-moe", source, "bfloat16", quantization_config=hf.FineGrainedFP8Config()).save_pretrained(folder)


def folder_of(shape: str, root: Path) -> Path:
    source = checkpoint(shape.removesuffix("-fp8"), root)
    if not (root / shape / "model.safetensors").exists():
        in_own_process(_write_fp8, source, root / shape)
    return root / shape


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    args = options.parse_args()
    print_header(["Call", "Shape, rows x tokens + new ones", "Stock, ms", "Ours", "Faster"])
    with own_process() as first, own_process() as second:
        processes = dict(zip(BEST_DTYPES, (first, second), strict=True))
        for name in args.cases:
            for given in CASES[name][1]:
                work = folder_of(given.shape, args.models), *given[1:]
                for ready in [each.submit(prepare, name, calls.Job(side, *work)) for side, each in processes.items()]:
                    ready.result()
                runs = [[each.submit(run).result() for each in processes.values()] for _ in range(1 + RUNS)]
                peer, ours = map(statistics.median, zip(*runs[1:], strict=True))
                print_row([name, given, f"{1000 * peer:,.1f}", f"{1000 * ours:,.1f}", f"{peer / ours:.1f}x"])


if __name__ == "__main__":
    main()
