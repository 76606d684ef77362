"""`mla-moe reward`"""

from typing import Any

from mla_moe.cli.training import TrainingJob
from mla_moe.trainers import RewardConfig, RewardTrainer


def run(**flags: Any) -> None:
    job = TrainingJob(**flags)
    args, options = job.begin(RewardConfig)
    data = {"train_dataset": job.records("reward", args), "eval_dataset": job.held_out("reward", args)}
    job.train(RewardTrainer(job.model, args, **data, peft_config=options.peft_config("SEQ_CLS")))
