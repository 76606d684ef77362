"""What the training commands share: their flags, and how they treat the output folder."""

import shutil
import sys
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil
import torch
from accelerate.utils import broadcast_object_list
from transformers import IntervalStrategy, Trainer
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from mla_moe.cli.interrupts import saving_on_interrupt
from mla_moe.cli.settings import parse_settings
from mla_moe.configuration.options import setting
from mla_moe.hub_upload import model_folder, refuse_full_folder
from mla_moe.trainers.data import Records
from mla_moe.trainers.resuming import last_whole_checkpoint

_RECORDS_PER_PROCESS, _MOST_PROCESSES = 2000, 16


@dataclass
class ModelOptions:
    dtype: str = field(default="auto", metadata={"choices": ["auto", "bfloat16", "float32"]})
    use_peft: bool = setting(False, "Train a LoRA adapter.")
    lora_r: int = 16
    lora_alpha: int = 32
    lora_target_modules: list[str] | None = None
    lora_modules_to_save: list[str] | None = None

    def peft_config(self, task_type: str = "CAUSAL_LM") -> object:
        if not self.use_peft:
            if self != ModelOptions(self.dtype):
                raise ValueError("The LoRA flags take effect only with --use_peft.")
            return None
        try:
            from peft import LoraConfig
        except ImportError as error:
            raise ValueError("--use_peft needs PEFT: install mla-moe with its [lora] extra.") from error
        return LoraConfig(
            task_type=task_type,
            r=self.lora_r,
            lora_alpha=self.lora_alpha,
            target_modules="all-linear" if self.lora_target_modules == ["all-linear"] else self.lora_target_modules,
            modules_to_save=self.lora_modules_to_save,
        )


@dataclass
class TrainingJob:
    model: str
    data: str
    columns: dict[str, str]
    output: Path
    config: Path | None
    overwrite: bool
    resume: bool
    settings: list[str]
    eval_data: str | None = None

    def begin(self, config_class: type, *option_classes: type) -> tuple[Any, ...]:
        """Check the folder, and return the trainer's config, the `ModelOptions`, and one of each further class."""
        classes = [config_class, ModelOptions, *option_classes]
        flags, use_cpu = [*self.settings, f"--output_dir={self.output}"], not torch.accelerator.is_available()
        args, options, *more = parse_settings(classes, flags, self.config, use_cpu=use_cpu)
        args.model_init_kwargs = {"dtype": options.dtype, **(args.model_init_kwargs or {})}
        if not (self.overwrite or self.resume):
            try:
                refuse_full_folder(self.output)
            except FileExistsError as error:
                raise FileExistsError(f"{error} To continue a run, pass --resume.") from None
        self.protect(self.model, "the model to train")
        if self.resume:
            args.resume_from_checkpoint = self._last_checkpoint()
        args.distributed_state.wait_for_everyone()  # no rank writes before all have looked at the folder
        return args, options, *more

    def _last_checkpoint(self) -> str | None:
        """A run that stopped before its first starts again, unless that would replace a model."""
        try:
            return last_whole_checkpoint(str(self.output))
        except FileNotFoundError:
            if any(self.output.glob("*config.json")):
                raise
        print(f"{self.output} holds no checkpoint, so training starts from its first step.", file=sys.stderr)
        return None

    def records(self, trainer: str, args: Any) -> Any:
        """TRL tokenizes one record at a time, so many are shared out among the cores."""
        records = Records(self.data, trainer, self.columns).dataset()
        processes = min(len(records) // _RECORDS_PER_PROCESS, psutil.cpu_count() or 1, _MOST_PROCESSES)
        if processes > 1 and getattr(args, "dataset_num_proc", 1) is None:
            args.dataset_num_proc = processes
        return records

    def held_out(self, trainer: str, args: Any) -> Any:
        if self.eval_data is None:
            if args.eval_strategy != IntervalStrategy.NO:
                raise ValueError("eval_strategy needs --eval-data.")
            return None
        if args.eval_strategy == IntervalStrategy.NO:
            args.eval_strategy = IntervalStrategy.EPOCH
        return Records(self.eval_data, trainer, self.columns).dataset()

    def protect(self, source: str, role: str) -> None:
        folder = Path(source).resolve()
        if source and folder.exists() and self.output.resolve() in (folder, folder.parent):
            raise ValueError(f"{self.output} holds {role}. Choose another folder for the result.")

    def drop_old_checkpoints(self, args: Any) -> None:
        """On --overwrite, since a later --resume would take one of them for this run's."""
        if self.overwrite and not (self.resume or args.resume_from_checkpoint) and args.process_index == 0:
            for old in self.output.glob(f"{PREFIX_CHECKPOINT_DIR}-[0-9]*"):
                shutil.rmtree(old)

    def train(self, trainer: Trainer) -> None:
        self.drop_old_checkpoints(trainer.args)
        with saving_on_interrupt(trainer):
            trainer.train(trainer.args.resume_from_checkpoint)
        write_together(trainer, self.output, lambda staging: trainer.save_model(str(staging)))
        if trainer.is_world_process_zero():
            print(f"Wrote {self.output}.")


def write_together(trainer: Trainer, folder: Path, write: Callable[[Path], None]) -> None:
    """The first rank stages the folder. Where the model is spread, the others write their parts there too."""
    is_first, is_spread = trainer.is_world_process_zero(), getattr(trainer, "part", None) is not None
    with model_folder(folder, overwrite=True) if is_first else nullcontext() as staging:
        if is_spread:
            write(broadcast_object_list([staging])[0])
        elif staging is not None:
            write(staging)
