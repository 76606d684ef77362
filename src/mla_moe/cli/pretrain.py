"""`mla-moe pretrain`"""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mla_moe.cli.model_options import ModelOptions
from mla_moe.cli.training import TrainingJob
from mla_moe.loading import ModelSource
from mla_moe.tokenization import load_tokenizer
from mla_moe.trainers.data.locations import is_on_hub
from mla_moe.trainers.data.sources import PASSAGE_CHARACTERS
from mla_moe.trainers.pretraining import PretrainConfig, PretrainTrainer, read_source
from mla_moe.trainers.pretraining.ema import EMA_FOLDER

_PASSAGE_CHARACTERS_PER_TOKEN = 32  # so that a passage of plain text fills several rows


def run(
    data: list[str],
    weights: list[float] | None,
    tokenizer: str | None,
    memory_map: bool,
    **flags: Any,
) -> None:
    if weights and len(weights) != len(data):
        raise ValueError(f"--weights has {len(weights)} numbers, but --data has {len(data)} sources.")
    if not weights and len(data) > 1 and any(map(is_on_hub, data)):
        raise ValueError("A data set on the Hub has no size on disk, so give each source's share with --weights.")
    job = TrainingJob("", data[0], **flags)
    args, options = job.begin(PretrainConfig)
    if options != ModelOptions(dtype=options.dtype):
        raise ValueError("Pre-training trains every weight, and takes no LoRA flags.")
    if args.extend and ModelSource(args.extend).is_adapter:
        raise ValueError(
            f"{args.extend} is an adapter, and --extend trains every weight. Merge it with mla-moe convert."
        )
    job.protect(args.extend, "the model to extend")
    job.protect(tokenizer, "the tokenizer")
    for source in data[1:]:
        job.protect(source, "the data")

    passage = max(PASSAGE_CHARACTERS, _PASSAGE_CHARACTERS_PER_TOKEN * args.steps()[-1].length)
    read = functools.partial(read_source, passage_characters=passage, columns=job.columns)
    shares: Sequence[float | None] = [None] * len(data) if weights is None else weights
    sources = [read(path, share, not memory_map) for path, share in zip(data, shares, strict=True)]
    held_out = None if job.eval_data is None else read(job.eval_data)
    tokenizer = args.resume_from_checkpoint or tokenizer
    trainer = PretrainTrainer(args, sources, load_tokenizer(tokenizer) if tokenizer else None, held_out)

    def save_average(folder: Path) -> None:
        trainer.save_ema(folder / EMA_FOLDER)

    job.train(trainer, save_average)
