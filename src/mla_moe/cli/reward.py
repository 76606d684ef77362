"""`mla-moe reward`"""

from typing import Any

from mla_moe.cli.training import TrainingJob
from mla_moe.trainers import RewardConfig, RewardTrainer


def run(**flags: Any) -> None:
    job = TrainingJob(**flags)
    args, options = job.begin(RewardConfig)
    records = job.records("reward", args)
    job.train(RewardTrainer(job.model, args, train_dataset=records, peft_config=options.peft_config("SEQ_CLS")))
