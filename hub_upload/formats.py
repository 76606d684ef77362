"""Rewrites a checkpoint's projections in another weight format. No model is built, and one shard is in memory."""

from pathlib import Path

import torch
from torch import Tensor
from transformers.utils.logging import tqdm

from mla_moe.hub_upload.convert.source import Source
from mla_moe.modeling.checkpoint.reader import CheckpointReader
from mla_moe.modeling.checkpoint.shards import ShardWriter, publish
from mla_moe.modeling.quantization import name_in_modules, split_suffix
from mla_moe.modeling.quantization.interface import WeightFormat, is_projection


def convert_format(source: str, folder: Path, target: WeightFormat | None) -> None:
    """Write `source` in the `target` format or else in bf16. Other tensors than the projections keep every bit.

    `source` is the folder or hub id of a model, or of an adapter, which is merged into its base.
    """
    model = Source(source)
    if target and target.file_suffixes and model.config.stacks_experts:
        kind = model.config.model_type
        raise ValueError(
            f"{target.title} files have a tensor for each expert, and transformers reads {kind}'s in stacks."
        )
    _write_shards(model.open(target), folder)
    if target:
        model.config.quantization_config = target.settings()
    model.config.save_pretrained(folder)
    model.copy_other_files(folder)


def _write_shards(reader: CheckpointReader, folder: Path) -> None:
    def converted(name: str) -> dict[str, Tensor]:
        full_name = name_in_modules(reader.full_names[name])
        if reader.format and reader.format.covers(name):
            tensors = reader.format.to_file(reader.read_as_format(name), torch.bfloat16)
            return {full_name + suffix: tensor for suffix, tensor in tensors.items()}
        if reader.stored_format(name) or (is_projection(name) and not reader.format):
            return {full_name: reader.read(name, torch.bfloat16)}
        return {full_name: reader.tensor(name)}

    writer = ShardWriter(folder)
    for name in tqdm(reader.slices, desc="Converting", unit="tensor"):
        if not split_suffix(name)[1]:
            writer.add(converted(name))
    publish(folder, writer.flush())
