"""`mla-moe sft`"""

import shutil
from dataclasses import dataclass, field
from pathlib import Path

import datasets
import torch
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR
from trl import TrlParser

from mla_moe.hub_upload import model_folder, refuse_full_folder
from mla_moe.trainers import SFTConfig, SFTTrainer

_READERS = {".jsonl": "json", ".json": "json", ".parquet": "parquet", ".txt": "text"}


@dataclass
class ModelOptions:
    dtype: str = field(default="auto", metadata={"choices": ["auto", "bfloat16", "float32"]})
    use_peft: bool = field(default=False, metadata={"help": "Train a LoRA adapter."})
    lora_r: int = 16
    lora_alpha: int = 32
    lora_target_modules: list[str] | None = None
    lora_modules_to_save: list[str] | None = None


def _records(file: Path, text_column: str) -> datasets.Dataset:
    if file.suffix.lower() not in _READERS:
        raise ValueError(f"{file} must end in one of {', '.join(_READERS)}.")
    if not file.stat().st_size:
        raise ValueError(f"{file} is empty.")
    try:
        records = datasets.load_dataset(_READERS[file.suffix.lower()], data_files=str(file), split="train")
    except datasets.exceptions.DatasetGenerationError as error:
        raise ValueError(f"{file} cannot be read: {error.__cause__}") from error
    if file.suffix.lower() == ".txt":
        records = records.filter(str.strip, input_columns="text")
    columns = {"messages", "conversations", "input_ids", text_column, "prompt", "completion"} & {*records.column_names}
    if not columns - {"prompt"}:
        raise ValueError(
            f"{file} has the columns {records.column_names}. It needs text, messages, or prompt and completion."
        )
    for column in sorted(columns):
        for number, value in enumerate(records[column], 1):
            if value is None:
                raise ValueError(f"Record {number} of {file} has no {column}.")
    return records


def _lora(options: ModelOptions) -> object:
    if not options.use_peft:
        return None
    try:
        from peft import LoraConfig
    except ImportError as error:
        raise ValueError("--use_peft needs PEFT: install mla-moe with its [lora] extra.") from error
    targets = options.lora_target_modules
    return LoraConfig(
        task_type="CAUSAL_LM",
        r=options.lora_r,
        lora_alpha=options.lora_alpha,
        target_modules="all-linear" if targets == ["all-linear"] else targets,
        modules_to_save=options.lora_modules_to_save,
    )


def run(model: str, data: Path, output: Path, overwrite: bool, resume: bool, settings: list[str]) -> None:
    parser = TrlParser([SFTConfig, ModelOptions], prog="mla-moe sft", allow_abbrev=False)
    if not torch.accelerator.is_available():
        parser.set_defaults(use_cpu=True)
    args, options = parser.parse_args_and_config([*settings, "--output_dir", str(output)])
    if not (overwrite or resume):
        refuse_full_folder(output)
    if output.resolve() in (Path(model).resolve(), Path(model).resolve().parent) and Path(model).exists():
        raise ValueError(f"{output} holds the model to train. Choose another folder for the result.")
    records = _records(data, args.dataset_text_field)
    args.distributed_state.wait_for_everyone()  # no rank writes before all have looked at the folder
    args.model_init_kwargs = {"dtype": options.dtype, **(args.model_init_kwargs or {})}
    trainer = SFTTrainer(model, args, train_dataset=records, peft_config=_lora(options))
    if overwrite and not (resume or args.resume_from_checkpoint) and trainer.is_world_process_zero():
        for old in output.glob(f"{PREFIX_CHECKPOINT_DIR}-[0-9]*"):  # a later --resume would take one for this run's
            shutil.rmtree(old)
    trainer.train(resume or args.resume_from_checkpoint)
    if trainer.is_world_process_zero():
        with model_folder(output, overwrite=True) as staging:
            trainer.save_model(str(staging))
        print(f"Wrote {output}.")
