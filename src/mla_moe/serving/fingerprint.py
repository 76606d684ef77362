"""A hash of a model, so that a KV cache is transferred only between workers that have the same weights.

It is computed once, from the files, so it depends neither on the parallel layout nor on how they are sharded.
"""

import hashlib
import json
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from transformers.utils import ADAPTER_SAFE_WEIGHTS_NAME, CONFIG_NAME, cached_file

from mla_moe.configuration.gguf_header import find_gguf
from mla_moe.configuration.ownership import file_digest
from mla_moe.loading import BASE_FIELD, ModelSource
from mla_moe.modeling.checkpoint.shards import existing, shards_in

_ORIGIN = (BASE_FIELD, "_name_or_path", "transformers_version")  # which may differ between two copies of one model


def fingerprint(source: ModelSource, adapters: Mapping[str, ModelSource] = {}) -> str:
    """Hash the configs and every tensor of a model and the `adapters` beside it, once loading has fetched the files."""
    if header := find_gguf(source.base):
        weights: Any = list(map(file_digest, sorted({tensor.file for tensor in header.tensors.values()})))
    else:
        weights = _tensor_digests(shards_in(Path(cached_file(source.base, CONFIG_NAME)).parent))
    described = {
        name: [
            _without_origin(each.adapter_settings),
            _tensor_digests(existing(file.parent, ADAPTER_SAFE_WEIGHTS_NAME)),
        ]
        for name, each in {"": source, **adapters}.items()
        if (file := each.adapter_file)
    }
    parts = _without_origin(source.config.to_diff_dict()), weights, described
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()


def _without_origin(settings: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if name not in _ORIGIN}


def _tensor_digests(shards: Iterable[str]) -> dict[str, str]:
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        return {name: digest for shard in pool.map(_digests, shards) for name, digest in shard.items()}


def _digests(shard: str) -> dict[str, str]:
    with safe_open(shard, framework="pt") as file:
        return {
            name: hashlib.sha256(file.get_tensor(name).flatten().view(torch.uint8).numpy()).hexdigest()
            for name in file.keys()  # noqa: SIM118
        }
