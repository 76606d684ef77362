"""`mla-moe sft`"""

from typing import Any

from mla_moe.cli.training import TrainingJob
from mla_moe.trainers import SFTConfig, SFTTrainer


def run(**flags: Any) -> None:
    job = TrainingJob(**flags)
    args, options = job.begin(SFTConfig)
    if args.dataset_text_field != "text":
        job.columns["text"], args.dataset_text_field = args.dataset_text_field, "text"
    data = {"train_dataset": job.records("sft", args), "eval_dataset": job.held_out("sft", args)}
    job.train(SFTTrainer(job.model, args, **data, peft_config=options.peft_config()))
