"""`mla-moe grpo`"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mla_moe.cli.sources import RewardOptions, open_responder
from mla_moe.cli.training import TrainingJob
from mla_moe.configuration.options import setting
from mla_moe.tokenization import Conversation
from mla_moe.trainers import GRPOConfig, GRPOTrainer
from mla_moe.trainers.responders import LocalModel, Reply, Responder, Sampling
from mla_moe.trainers.rewards import Judge


@dataclass
class JudgeOptions:
    judge: str | None = setting(None, "Folder, hub id or URL. Unset, the policy judges.")
    judge_model: str | None = setting(None, "The model's name at the URL.")
    judge_key_env: str | None = setting(None, "Environment variable with the URL's key.")
    judge_votes: int = Judge.votes
    judge_principles: str = Judge.principles
    judge_max_new_tokens: int = 512


def run(**flags: Any) -> None:
    job = TrainingJob(**flags)
    args, options, rewards, judging = job.begin(GRPOConfig, RewardOptions, JudgeOptions)
    records, held_out = job.records("grpo", args), job.held_out("grpo", args)
    sampling = Sampling(judging.judge_max_new_tokens)

    def policy(conversations: Sequence[Conversation]) -> Iterator[tuple[int, Reply]]:
        return LocalModel(trainer.model, trainer.processing_class, sampling)(conversations)

    def judge() -> Responder:
        if judging.judge is None:
            return policy
        job.protect(judging.judge, "the judge")
        return open_responder("judge", judging.judge, judging.judge_model, judging.judge_key_env, sampling, args.device)

    def reward(name: str) -> Any:
        if name == "judge":
            return Judge(judge(), judging.judge_votes, judging.judge_principles)
        if "/" in name or Path(name, "config.json").exists() or Path(name, "adapter_config.json").exists():
            job.protect(name, "a reward model")
            return name  # which the trainer loads
        return rewards.function(name, records.column_names)

    names = rewards.names(records.column_names)
    if judging != JudgeOptions() and "judge" not in names:
        raise ValueError("The judge's flags take effect only with judge among --reward_funcs.")
    trainer = GRPOTrainer(
        job.model, list(map(reward, names)), args, records, held_out, peft_config=options.peft_config()
    )
    job.train(trainer)
