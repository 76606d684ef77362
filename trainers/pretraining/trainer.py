"""The transformers `Trainer` on the paper's schedules.

The batch changes from step to step, which the `Trainer`'s fixed accumulation cannot follow. So it is handed each step
as one batch, and `training_step` cuts that into forward passes. Every rank packs the whole step and keeps its share:
a run is then the same on any number of devices, and may resume on another.
"""

import functools
import hashlib
import math
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from itertools import accumulate, islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import LambdaLR, LRScheduler
from transformers import IntervalStrategy, PreTrainedTokenizerBase, Trainer

from mla_moe.configuration.ownership import file_digest
from mla_moe.configuration.settings import encode_settings, read_settings
from mla_moe.tokenization import load_tokenizer
from mla_moe.tokenization.documents import DocumentEncoder
from mla_moe.trainers.data.sources import Source
from mla_moe.trainers.objective import ObjectiveTrainer, unlogged
from mla_moe.trainers.pretraining import initialization
from mla_moe.trainers.pretraining.config import PretrainConfig
from mla_moe.trainers.pretraining.ema import EMA_FOLDER, EMACallback
from mla_moe.trainers.pretraining.packing import Row, RowStream, collate, encoded_alone, pack_window
from mla_moe.trainers.pretraining.schedule import Step

_POSITION_FILE = "data_position.json"
_TERMS = ("cross_entropy", "accuracy", "mtp_loss", "mtp_accuracy", "balance_loss", "indexer_loss")
_SCHEDULED = ("bias_update_speed", "mtp_loss_weight")
# With another value of any of these, a resumed run would not be the same run.
_RECIPE = (
    "preset tokens max_length batch_size learning_rate warmup_steps seed data_seed mask_documents fim_rate "
    "newline_split_rate ema_decay extension_stages yarn_factor mtp_loss_weight bias_update_speed"
)
_VALIDATION_TOKENS = 2**17
_DOCUMENTS_HASHED = 100
_NO_ROW: Row = {"input_ids": np.empty(0)}


class _TermLogger(Trainer):
    """What `ObjectiveTrainer` needs of TRL's trainers, and the plain one lacks: `peft_config` and `train_metrics`."""

    def __init__(self, peft_config: None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.train_metrics = defaultdict[str, list[float]](list)

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if "loss" in logs:
            logs |= {name: statistics.fmean(values) for name, values in self.train_metrics.items()}
            self.train_metrics.clear()
        super().log(logs, start_time)


class _Batches:
    """This rank's rows of each step that is left. Nothing is read ahead, so a checkpoint has the exact position."""

    def __init__(self, trainer: "PretrainTrainer") -> None:
        self.trainer = trainer

    def __len__(self) -> int:
        return len(self.trainer.steps)

    def __iter__(self) -> Iterator[dict[str, Tensor]]:
        trainer = self.trainer
        index, count = trainer.accelerator.process_index, trainer.accelerator.num_processes
        for step in trainer.steps[trainer.state.global_step :]:
            rows = trainer.rows.take(step.rows, step.length)[index::count]
            yield trainer.data_collator(rows + [_NO_ROW] * (math.ceil(step.rows / count) - len(rows)))


class PretrainTrainer(ObjectiveTrainer, _TermLogger):
    """Trains a new model of `args.preset`, or extends the context of `args.extend`.

    Args:
        args: The settings.
        sources: The corpora to mix, as from `read_source`.
        processing_class: The tokenizer. By default, that of `args.extend`, or a new one trained on the sources.
        eval_source: A corpus whose start gives the validation loss.
        **kwargs: Further arguments of transformers' `Trainer`.
    """

    def __init__(
        self,
        args: PretrainConfig,
        sources: Sequence[Source],
        processing_class: PreTrainedTokenizerBase | None = None,
        eval_source: Source | None = None,
        **kwargs: Any,
    ) -> None:
        if not isinstance(args, PretrainConfig):
            raise TypeError(f"args must be PretrainConfig, which holds the schedules, not {type(args).__name__}.")
        config = initialization.model_config(args)
        self.sources, self.steps = sources, args.steps()
        self.tokens_seen = list(accumulate((step.rows * step.length for step in self.steps), initial=0))
        self.data_seed = args.seed if args.data_seed is None else args.data_seed
        tokenizer = processing_class
        if tokenizer is None and args.extend:
            tokenizer = load_tokenizer(args.extend)
        elif tokenizer is None:
            tokenizer = initialization.new_tokenizer(sources, config.vocab_size, self.data_seed)
        step_tokens = max(args.batch_size * args.max_length, self.steps[-1].length)
        initialization.refuse_small_corpus(sources, tokenizer, step_tokens)
        self.encoder = initialization.document_encoder(tokenizer, args)
        if eval_source is not None and args.eval_strategy == IntervalStrategy.NO:
            args.eval_strategy = IntervalStrategy.STEPS
        model = initialization.first_model(config, tokenizer, args)
        self.model_size = model.num_parameters()  # while it is whole
        super().__init__(
            model=model,
            args=args,
            data_collator=functools.partial(collate, mask_documents=args.mask_documents),
            eval_dataset=None if eval_source is None else self._validation_rows(eval_source, tokenizer),
            processing_class=tokenizer,
            **kwargs,
        )
        if self.is_deepspeed_enabled or self.is_fsdp_enabled:
            raise NotImplementedError("Pre-training takes no deepspeed or fsdp. To shard it, set sharded_parallel.")
        args.remove_unused_columns = False
        self.peaks = {name: getattr(self.model.config, name) for name in _SCHEDULED}
        self.rows = RowStream(sources, self.encoder, self.data_seed)
        self.ema: EMACallback | None = None
        if args.ema_decay and (self.part is not None or self.is_world_process_zero()):
            self.ema = EMACallback(self.model, args.ema_decay)
            self.add_callback(self.ema)

    def _validation_rows(self, source: Source, tokenizer: PreTrainedTokenizerBase) -> list[Row]:
        initialization.refuse_small_corpus([source], tokenizer, 0)
        as_written, rng = DocumentEncoder(tokenizer, 0, 0), np.random.default_rng(0)
        length = self.steps[-1].length
        groups = encoded_alone(source.documents(), as_written, length, rng)
        return pack_window(groups, length, _VALIDATION_TOKENS, rng)[0]

    def get_train_dataloader(self) -> _Batches:
        return _Batches(self)

    def get_resumed_dataloader(self, dataloader: _Batches, num_batches: int) -> _Batches:
        return dataloader  # the checkpoint gave the position, so nothing is read again to be skipped

    def set_initial_training_values(self, args: PretrainConfig, dataloader: _Batches) -> tuple[int, ...]:
        """One epoch of all the steps, if any is left. `max_steps` stops a run early, and leaves its schedules alone."""
        count = len(self.steps)
        steps = min(count, args.max_steps) if args.max_steps > 0 else count
        rows = sum(step.rows for step in self.steps[:steps])
        return int(self.resumed_step < steps), count, rows, rows, args.batch_size, count, steps

    def create_scheduler(self, num_training_steps: int, optimizer: Any = None) -> LRScheduler:
        steps = self.steps
        self.lr_scheduler = LambdaLR(
            optimizer or self.optimizer, lambda index: steps[min(index, len(steps) - 1)].learning_rate
        )
        return self.lr_scheduler

    def _apply_schedule(self, step: Step) -> None:
        for name, peak in self.peaks.items():
            setattr(self.model.config, name, round(peak * getattr(step, name), 12))

    def training_step(self, model: nn.Module, inputs: dict[str, Tensor], num_items_in_batch: Any = None) -> Tensor:
        self._apply_schedule(step := self.steps[self.state.global_step])
        # Longer rows go fewer at a time.
        rows = max(1, self.args.per_device_train_batch_size * self.args.max_length // step.length)
        starts = range(0, len(inputs["input_ids"]), rows)
        self.current_gradient_accumulation_steps = len(starts)
        losses = []
        for first in starts:
            part = {name: values[first : first + rows] for name, values in inputs.items()}
            with nullcontext() if first == starts[-1] else self.accelerator.no_sync(model):
                losses.append(super().training_step(model, part, num_items_in_batch))
        return torch.stack(losses).sum()

    def compute_loss(
        self, model: nn.Module, inputs: dict[str, Any], return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        inputs = inputs | {"use_cache": False} | ({"logits_to_keep": 1} if self.compute_metrics is None else {})
        loss, outputs = super().compute_loss(model, inputs, True, num_items_in_batch)
        if model.training:
            self.record_terms({name: outputs[name] for name in _TERMS if name in outputs}, summed=True)
            # The `Trainer` has scaled the loss likewise: each rank's is its share, but their gradients get averaged.
            ranks = self.accelerator.num_processes if self.args.average_tokens_across_devices else 1
            loss = outputs.cross_entropy.detach() * ranks + unlogged(loss)
        return (loss, outputs) if return_outputs else loss

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        logs["num_tokens"] = self.tokens_seen[self.state.global_step]
        if "loss" in logs:
            step = self.steps[self.state.global_step - 1]
            logs |= {"batch_size": step.rows, "max_length": step.length}
            logs |= {name: getattr(self.model.config, name) for name in _SCHEDULED}
        super().log(logs, start_time)

    def save_ema(self, folder: str | Path) -> None:
        """Write the averaged weights as a model of their own. The first rank holds them, or each rank its part."""
        if self.ema is not None:
            self.ema.save(Path(folder))
            if self.is_world_process_zero():
                self.processing_class.save_pretrained(folder)

    @functools.cached_property
    def data_digest(self) -> str:
        """A corpus is too large to read for this, so it takes samples of each file, and the first documents."""
        digest = hashlib.sha256()
        for source in self.sources:
            first = (text for text, _ in islice(source.documents(), _DOCUMENTS_HASHED))
            digest.update(ascii([*map(file_digest, source.files), *first]).encode())
        return digest.hexdigest()[:16]

    def _settings(self) -> dict[str, Any]:
        return {name: getattr(self.args, name) for name in _RECIPE.split()}

    def describe_run(self) -> dict[str, Any]:
        run = super().describe_run()
        run["settings"] |= self._settings() | {"lr_scheduler_type": "DeepSeek-V3's", "rows_per_step": None}
        return run

    def _recipe(self) -> dict[str, Any]:
        weights = [source.weight for source in self.sources]
        return self._settings() | {"size or weight of the data": weights, "size of model": self.model_size}

    def save_optimizer_and_scheduler(self, output_dir: str) -> None:
        super().save_optimizer_and_scheduler(output_dir)
        self.save_ema(Path(output_dir, EMA_FOLDER))
        if self.args.should_save:
            position = {"recipe": self._recipe(), "step": self.state.global_step, "rows": self.rows.position()}
            Path(output_dir, _POSITION_FILE).write_bytes(encode_settings(position))

    def load_from_checkpoint(self, resume_from_checkpoint: str, model: nn.Module | None = None) -> None:
        folder = Path(resume_from_checkpoint)
        if not (saved := read_settings(folder / _POSITION_FILE)):
            raise FileNotFoundError(f"{folder} has no {_POSITION_FILE}, so pre-training cannot resume from it.")
        for name, value in self._recipe().items():
            if (before := saved["recipe"].get(name)) != value:
                raise ValueError(f"The run in {folder} cannot resume with another {name}: {value}, for {before}.")
        super().load_from_checkpoint(resume_from_checkpoint, model)
        self._apply_schedule(self.steps[saved["step"] - 1])  # no step may be left to do that
        self.rows = RowStream(self.sources, self.encoder, self.data_seed, saved["rows"])
        if self.ema is not None:
            self.ema.load(folder / EMA_FOLDER)
