"""`mla-moe eval`"""

import functools
import importlib
import json
import operator
import statistics
import sys
from collections.abc import Iterator
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from tqdm.auto import tqdm
from transformers.trainer import TRAINER_STATE_NAME

from mla_moe.configuration.record import RECORD_FILE
from mla_moe.configuration.settings import read_settings
from mla_moe.evaluation import Haystack, TextScore, needle_test, score_text
from mla_moe.loading import ModelSource, without_peft_wrapper
from mla_moe.trainers.data.sources import Source, read_source

_PASSAGE_CHARACTERS = 2**18
_SHORTEST_NEEDLE_TEST, _LONGEST_NEEDLE_TEST = 128, 2**21


def _from_extra(module: str, extra: str, flag: str) -> Any:
    try:
        return importlib.import_module(f"mla_moe.evaluation.{module}")
    except ModuleNotFoundError as error:
        raise ValueError(f"{flag} needs {error.name}: install mla-moe with its [{extra}] extra.") from error


def _texts(source: Source) -> Iterator[str]:
    with tqdm(desc=source.name, unit="char", unit_scale=True, delay=1) as progress:
        for text, _ in source.documents():
            yield text
            progress.update(len(text))


@dataclass
class _Evaluation:
    model: str
    text: list[str] | None
    columns: dict[str, str]
    max_length: int | None
    tasks: list[str] | None
    task_data: Path | None
    task_configs: Path | None
    shots: int | None
    limit: int | None
    chat: bool
    needle: list[int] | None
    haystack: str | None
    batch_size: int
    dtype: str
    pictures: Path | None

    def check(self) -> None:
        if not (self.text or self.tasks or self.pictures or self.needle is not None):
            raise ValueError("Say what to score: --text FILE, --tasks NAME or --needle.")
        for flag in ("task_data", "task_configs", "shots", "limit"):
            if getattr(self, flag) is not None and not self.tasks:
                raise ValueError(f"--{flag.replace('_', '-')} takes effect only with --tasks.")
        if max(self.needle or [0]) > _LONGEST_NEEDLE_TEST:
            raise ValueError(f"--needle takes lengths up to {_LONGEST_NEEDLE_TEST:,}.")
        if self.haystack and self.needle is None:
            raise ValueError("--haystack takes effect only with --needle.")

    def report(self) -> dict[str, Any]:
        """Whatever can be wrong with the input is found before the model is loaded."""
        read = functools.partial(read_source, passage_characters=_PASSAGE_CHARACTERS, columns=self.columns)
        sources = list(map(read, self.text or ()))
        stored = ModelSource(self.model, dtype=self.dtype, device_map="auto" if torch.cuda.is_available() else None)
        tokenizer = stored.tokenizer()
        if self.chat and not tokenizer.chat_template:
            raise ValueError(f"{self.model} has no chat template, so it is not a chat model.")
        if self.needle is not None:
            hay: dict[str, Any] = {"documents": _texts(read(self.haystack))} if self.haystack else {}
            haystack = Haystack(tokenizer, chat=self.chat, **hay)
        if self.pictures:
            _from_extra("pictures", "plot", "--pictures")
            self.pictures.mkdir(parents=True, exist_ok=True)
        if self.tasks:
            harness = _from_extra("tasks", "eval", "--tasks")
            tasks = harness.Tasks(self.tasks, self.task_data, harness.TaskManager(include_path=self.task_configs))
        model = without_peft_wrapper(stored.model())

        report: dict[str, Any] = {}
        texts = {
            source.name: score_text(model, tokenizer, _texts(source), self.max_length, self.batch_size)
            for source in sources
        }
        if texts:
            report |= functools.reduce(operator.add, texts.values()).figures()
        if len(texts) > 1:
            report["texts"] = {name: score.figures() for name, score in texts.items()}
        if self.tasks:
            report["tasks"] = harness.scores(
                tasks.run(model, tokenizer, self.shots, self.limit, self.chat, self.batch_size)
            )
        found = {}
        if self.needle is not None:
            lengths = self.needle or _halvings(model.config.max_position_embeddings)
            found = needle_test(model, haystack, lengths, batch_size=self.batch_size)
            report["needle"] = {length: statistics.fmean(shares.values()) for length, shares in found.items()}
        if self.pictures:
            report["pictures"] = self._draw(self.pictures, model.config, texts, found)
        return report

    def _draw(self, folder: Path, config: Any, texts: dict[str, TextScore], found: Any) -> dict[str, str]:
        from mla_moe.evaluation.pictures import draw_expert_load, draw_losses, draw_needles

        record = read_settings(Path(self.model, RECORD_FILE)).get("run")
        history = (record or read_settings(Path(self.model, TRAINER_STATE_NAME))).get("log_history", [])
        files: dict[str, Path] = {}
        if any("loss" in entry for entry in history):
            draw_losses({self.model: history}, files.setdefault("losses", folder / "losses.png"))
        if loads := {name: score.relative_load() for name, score in texts.items() if len(score.expert_load)}:
            draw_expert_load(loads, config.first_k_dense_replace, files.setdefault("experts", folder / "experts.png"))
        if found:
            draw_needles({self.model: found}, files.setdefault("needle", folder / "needle.png"))
        if not files:
            print(f"There is nothing to draw: {self.model} has no log of its training.", file=sys.stderr)
        return {name: str(file) for name, file in files.items()}


def _halvings(context: int) -> list[int]:
    shorter = (context >> times for times in range(1, context.bit_length()))
    return sorted([context, *(length for length in shorter if length >= _SHORTEST_NEEDLE_TEST)])


def _rows(report: dict[Any, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for name, value in report.items():
        if isinstance(value, dict):
            yield from _rows(value, f"{prefix}{name}  ")
        else:
            yield f"{prefix}{name}", f"{value:.4f}" if isinstance(value, float) else str(value)


def run(as_json: bool, **flags: Any) -> None:
    evaluation = _Evaluation(**flags)
    evaluation.check()
    with redirect_stdout(sys.stderr):  # libraries print, and the output is the report alone
        report = evaluation.report()
    if as_json:
        print(json.dumps(report, indent=2))
        return
    rows = dict(_rows(report))
    for name, value in rows.items():
        print(f"{name:<{max(map(len, rows))}}  {value}")
