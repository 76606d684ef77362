"""`mla-moe distill`: ask the teacher, keep what passes, and fine-tune on it."""

import functools
import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
from transformers import set_seed

from mla_moe.cli.sources import RewardOptions, open_responder
from mla_moe.cli.training import TrainingJob
from mla_moe.configuration.options import setting
from mla_moe.configuration.replacement import replacing
from mla_moe.tokenization import Conversation
from mla_moe.trainers import SFTConfig, SFTTrainer
from mla_moe.trainers.arguments import context_length, model_source
from mla_moe.trainers.distillation import Distiller, ReplyLog, SampleEncoder
from mla_moe.trainers.distillation.samples import Sample
from mla_moe.trainers.responders import Endpoint, Reply, Responder, Sampling

REPLIES, SAMPLES = "replies.jsonl", "samples.jsonl"
_SAMPLE_STARTS = (b'{"kind": "original", "prompt": ', b'{"kind": "teacher", "prompt": ')


@dataclass
class TeacherOptions:
    teacher: str = field(metadata={"help": "Folder, hub id, or the URL of an OpenAI-compatible endpoint."})
    teacher_model: str | None = setting(None, "The model's name at the URL.")
    teacher_key_env: str | None = setting(None, "Environment variable with the URL's key.")
    teacher_max_new_tokens: int = Sampling.max_new_tokens
    teacher_temperature: float = Sampling.temperature
    teacher_batch_size: int = Sampling.batch_size
    teacher_timeout: float = Endpoint.timeout
    teacher_retries: int = Endpoint.retries
    attempts: int = setting(Distiller.attempts, "Most replies to ask for, per problem.")
    system_prompt: str = Distiller.system_prompt
    samples_only: bool = setting(False, "Stop before the fine-tuning.")


class _Teacher:
    """Opened at the first question, which a resumed run may never ask."""

    def __init__(self, options: TeacherOptions, device: torch.device) -> None:
        self.options, self.device = options, device
        self.sampling = Sampling(
            options.teacher_max_new_tokens, options.teacher_temperature, options.teacher_batch_size
        )
        # An endpoint goes by its model's name, so that a server may come back at another address.
        model = options.teacher_model or options.teacher.rstrip("/")
        self.name = f"{model} {self.sampling.max_new_tokens} {self.sampling.temperature:g}"

    @functools.cached_property
    def responder(self) -> Responder:
        options = self.options
        source = options.teacher, options.teacher_model, options.teacher_key_env
        connection: dict[str, Any] = {"timeout": options.teacher_timeout, "retries": options.teacher_retries}
        return open_responder("teacher", *source, self.sampling, self.device, **connection)

    def __call__(self, conversations: Sequence[Conversation]) -> Iterator[tuple[int, Reply]]:
        return self.responder(conversations)


def _write_samples(file: Path, samples: Sequence[Sample]) -> None:
    ours = []
    if file.is_file():
        with file.open("rb") as lines:
            ours = [file] if all(line.startswith(_SAMPLE_STARTS) for line in lines) else []
    with replacing(file.parent, [file], ours), file.open("w", encoding="utf-8") as stream:
        stream.writelines(json.dumps(asdict(sample)) + "\n" for sample in samples)


def run(**flags: Any) -> None:
    job = TrainingJob(**flags, also_written=(REPLIES, SAMPLES))
    args, options, rewards, teaching = job.begin(SFTConfig, RewardOptions, TeacherOptions)
    job.protect(teaching.teacher, "the teacher")
    records = job.records("grpo", args)
    checks = [rewards.function(name, records.column_names) for name in rewards.names(records.column_names)]
    encoder = SampleEncoder(model_source(job.model, args).tokenizer())
    max_length = args.max_length or context_length(job.model, args)
    peft_config = options.peft_config()

    with args.main_process_first(local=False, desc="asking the teacher"):  # the other ranks find all in the log
        teacher = _Teacher(teaching, args.device)
        log = ReplyLog(job.output / REPLIES, teacher.name)
        set_seed(args.seed + len(log.replies))  # so that a resumed run does not repeat its draws
        distiller = Distiller(teacher, checks, encoder, log, teaching.attempts, max_length, teaching.system_prompt)
        samples = distiller.samples(records.to_list())
    tally = ", ".join(f"{count} {verdict}" for verdict, count in sorted(distiller.verdicts.items()))
    if not distiller.verdicts["kept"]:
        raise ValueError(f"None of the teacher's replies can be kept: {tally}. They are in {log.file}.")
    del teacher, distiller  # the student needs the memory
    if args.process_index == 0:
        _write_samples(job.output / SAMPLES, samples)
        print(f"The teacher's replies: {tally}. Wrote {len(samples)} samples to {job.output / SAMPLES}.")
    if teaching.samples_only:
        return
    job.train(SFTTrainer(job.model, args, train_dataset=encoder.dataset(samples), peft_config=peft_config))
