"""Converts a model of another architecture into a plain `deepseek_v3` checkpoint with a smaller cache."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import psutil
import torch
from transformers import AutoModelForCausalLM
from transformers.utils.logging import tqdm

from mla_moe.configuration import MlaMoeConfig
from mla_moe.configuration.ownership import file_digest
from mla_moe.configuration.record import write_record
from mla_moe.hub_upload.convert.source import Source
from mla_moe.hub_upload.fitting.architectures import ARCHITECTURES, obstacle
from mla_moe.hub_upload.fitting.attend import best_device, fast_dtype
from mla_moe.hub_upload.fitting.layer_fit import States, fit_layer
from mla_moe.hub_upload.fitting.own_text import own_text
from mla_moe.hub_upload.fitting.progress import Progress
from mla_moe.hub_upload.fitting.report import Report, measure
from mla_moe.hub_upload.fitting.rows import Row, Rows, data_rows
from mla_moe.hub_upload.fitting.target import layer_tensors, outer_tensors, source_cache_width, target_config
from mla_moe.hub_upload.fitting.teacher import Teacher
from mla_moe.hub_upload.folders import model_folder, protect_input, refuse_full_folder
from mla_moe.hub_upload.upcycling import DEFAULT_TOP_K, check_experts_fit
from mla_moe.modeling.checkpoint.shards import ShardWriter, publish
from mla_moe.tokenization import load_tokenizer

logger = logging.getLogger(__name__)

_REPLY_TOKENS = 224
_ROOM_TO_GENERATE = 1.5  # times the weights


@dataclass(frozen=True)
class FitSettings:
    """How `convert_fitted` fits.

    Args:
        kv_lora_rank: The latent's width. By default 512, or what halves the cache if that would save nothing.
        context: The longest rows to fit on and to measure. At most the source's own limit is used.
        tokens: How much of the data to fit on. By default 20,480, or 16 times the hidden size if that is more.
        own_texts: How many chats the source writes, to be fitted on beside the data.
        steps: Optimizer steps for each layer.
        experts: Routed experts for a dense source, which otherwise stays dense.
        top_k: How many of those a token uses.
    """

    kv_lora_rank: int | None = None
    context: int = 4096
    tokens: int | None = None
    own_texts: int = 48
    steps: int = 80
    experts: int | None = None
    top_k: int | None = None


@torch.no_grad()
def convert_fitted(
    source: str, output: Path, texts: Iterable[str], settings: FitSettings = FitSettings(), overwrite: bool = False
) -> Report:
    """Fit on `texts`, and write the result to the folder `output`. After a kill, the same call goes on."""
    protect_input(output, source, "the source")
    if not overwrite:
        refuse_full_folder(output)
    model = Source(source)
    context = min(settings.context, getattr(model.config, "max_position_embeddings", settings.context))
    _check(model, settings, context)
    teacher = Teacher(model, best_device())
    config = target_config(teacher, context, settings.kv_lora_rank, settings.experts, settings.top_k or DEFAULT_TOP_K)
    tokenizer = load_tokenizer(source)
    rows = data_rows(texts, tokenizer, settings.tokens, context, config.hidden_size)

    shards = sorted(set(teacher.reader.shards.values()))
    progress = Progress(output, (list(map(file_digest, shards)), model.config.to_json_string(), rows, settings))
    with torch.random.fork_rng():
        own = progress.load("own-text", lambda: _own_text(source, teacher, tokenizer, settings, context))
        rows = rows.with_own_text(own, context)
        states = _fit_layers(teacher, rows, config, settings.steps, progress)
        held_out, config.max_position_embeddings = measure(teacher, states, rows, context)
        del states
        with model_folder(output, overwrite) as staging:
            size = _write(model, teacher, config, progress, staging)
    progress.delete()
    return Report(
        (source_cache_width(teacher), sum(config.cached_widths().values())),
        (sum(shard.stat().st_size for shard in shards), size),
        (model.config.max_position_embeddings, config.max_position_embeddings),
        held_out,
    )


def _check(model: Source, settings: FitSettings, context: int) -> None:
    if reason := "it is an adapter" if model.is_adapter else obstacle(model.config, context):
        raise ValueError(f"{model.name} cannot be converted: {reason}.")
    if ARCHITECTURES[model.config.model_type].moe and (settings.experts or settings.top_k):
        raise ValueError(f"{model.name} keeps its own experts. --experts and --top-k are for a dense source.")
    if settings.top_k and not settings.experts:
        raise ValueError("--top-k needs --experts, without which the model stays dense.")
    for name, least in {"kv_lora_rank": 2, "context": 16, "own_texts": 0, "steps": 0}.items():
        if (value := getattr(settings, name)) is not None and value < least:
            raise ValueError(f"--{name.replace('_', '-')} must be at least {least}, not {value}.")
    check_experts_fit(model.config, settings.experts or 1, layers=1)


def _own_text(source: str, teacher: Teacher, tokenizer: Any, settings: FitSettings, context: int) -> list[Row]:
    """This step alone needs the whole source in memory."""
    if not settings.own_texts:
        return []
    device, dtype = teacher.device, fast_dtype(teacher.device)
    free = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else psutil.virtual_memory().available
    if teacher.parameters * dtype.itemsize * _ROOM_TO_GENERATE > free:
        logger.warning("%s does not fit in memory, so it writes no text of its own. Use varied data.", source)
        return []
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(source, dtype=dtype, device_map=device)
    return own_text(model, tokenizer, settings.own_texts, min(_REPLY_TOKENS, context // 2))


def _fit_layers(teacher: Teacher, rows: Rows, config: MlaMoeConfig, steps: int, progress: Progress) -> States:
    def embedded() -> tuple[int, torch.Tensor, torch.Tensor]:
        ids = torch.tensor(list(chain(*rows.all())), device=teacher.device)
        hidden = teacher.tensor("embed_tokens.weight")[ids].float() * teacher.scales.embedding
        return 0, hidden, hidden.clone()

    done, source, result = progress.load("states", embedded)
    states, total = (
        States(source.to(teacher.device), result.to(teacher.device), list(map(len, rows.all())), len(rows.fitted)),
        config.num_hidden_layers,
    )
    for index in (bar := tqdm(range(done, total), desc="Fitting", unit="layer", initial=done, total=total)):
        torch.manual_seed(index)
        progress.save(f"layer-{index}", fit_layer(teacher.layer(index), states, config, steps, index))
        if not (error := states.error()) < torch.inf:
            raise FloatingPointError(f"The fit of layer {index} gave hidden states that are not finite.")
        progress.save("states", (index + 1, states.source, states.result))
        bar.set_postfix_str(f"held-out error {error:.2%}")
    return states


def _write(model: Source, teacher: Teacher, config: MlaMoeConfig, progress: Progress, folder: Path) -> int:
    """Returns the weights' size."""
    torch.manual_seed(0)
    indices = range(config.num_hidden_layers)
    layers = (layer_tensors(teacher, i, progress.load(f"layer-{i}"), config) for i in indices)
    writer = ShardWriter(folder)
    for name, tensor in chain(outer_tensors(teacher), chain.from_iterable(layers)):
        writer.add({name: tensor.cpu()})
    publish(folder, written := writer.flush())
    config.save_pretrained(folder)
    model.copy_other_files(folder)
    write_record(folder, model.name)
    return sum(sum(sizes.values()) for sizes in written.values())
