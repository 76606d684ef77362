"""`mla-moe sft`"""

from typing import Any

from mla_moe.cli.training import TrainingJob
from mla_moe.trainers import SFTConfig, SFTTrainer


def run(**flags: Any) -> None:
    job = TrainingJob(**flags)
    args, options = job.begin(SFTConfig)
    if args.dataset_text_field != "text":
        job.columns["text"], args.dataset_text_field = args.dataset_text_field, "text"
    records = job.records("sft", args)
    job.train(SFTTrainer(job.model, args, train_dataset=records, peft_config=options.peft_config()))
