"""Rewrites a checkpoint's projections from FP8 to bf16, or back. No model is built, and one shard is in memory."""

import shutil
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from torch import Tensor
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME
from transformers.utils.logging import tqdm

from mla_moe.configuration import MlaMoeConfig
from mla_moe.configuration.quantization import FP8_METHOD, SCALE_SUFFIX, fp8_settings, is_projection, settings_of
from mla_moe.modeling.shards import ShardWriter, publish, shards_in
from mla_moe.modeling.stored import StoredTensors
from mla_moe.tokenization import write_tokenizer

_COPIED = ("LICENSE*", "generation_config.json")


def convert_fp8(source: str, folder: Path, to_fp8: bool, power_of_two: bool = False) -> None:
    """Write `source`, a folder or hub id, to `folder`. A tensor that need not change keeps every bit."""
    config = MlaMoeConfig.from_pretrained(source)
    method = settings_of(config).get("quant_method")
    if method not in (None, FP8_METHOD):
        raise ValueError(f"{source} is quantised with {method}. Only FP8 and unquantised weights can be converted.")
    if to_fp8 and method:
        raise ValueError(f"{source} is FP8 already.")
    wanted = [*_COPIED, "model*.safetensors", SAFE_WEIGHTS_INDEX_NAME]
    local = Path(source if Path(source).is_dir() else snapshot_download(source, allow_patterns=wanted))
    stored = StoredTensors(shards_in(local))
    stored.check_scales(source)
    _write_shards(stored, folder, to_fp8, power_of_two)

    if to_fp8:
        config.quantization_config = fp8_settings(power_of_two)
    elif method:
        del config.quantization_config
    config.save_pretrained(folder)
    write_tokenizer(source, folder)
    for pattern in _COPIED:
        for file in filter(Path.is_file, local.glob(pattern)):
            shutil.copyfile(file, folder / file.name)


def _write_shards(stored: StoredTensors, folder: Path, to_fp8: bool, power_of_two: bool) -> None:
    def converted(name: str) -> dict[str, Tensor]:
        full_name = stored.full_names[name]
        if to_fp8 and is_projection(name):
            values, scales = stored.read_scaled(name, power_of_two)
            return {full_name: values, full_name + SCALE_SUFFIX: scales}
        if stored.is_fp8(name) or is_projection(name):
            return {full_name: stored.read(name, torch.bfloat16)}
        return {full_name: stored.tensor(name)}

    writer = ShardWriter(folder)
    for name in tqdm(stored.slices, desc="Converting", unit="tensor"):
        if not name.endswith(SCALE_SUFFIX):
            writer.add(converted(name))
    publish(folder, writer.flush())
