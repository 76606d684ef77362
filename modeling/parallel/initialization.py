"""Random weights for a model that no rank holds whole. Each matrix has its own seed, so every layout draws the same."""

import zlib
from typing import Any

import torch
from torch import Tensor

from mla_moe.modeling.compat.torch_internals import local_region
from mla_moe.modeling.parallel.plans import copy_shard, local_tensor


def init_shard(model: Any, name: str, out: Tensor) -> None:
    def draw(label: str, shape: torch.Size) -> Tensor:
        generator = torch.Generator().manual_seed(zlib.crc32(f"{torch.initial_seed()} {label}".encode()))
        return torch.empty(shape).normal_(std=model.config.initializer_range, generator=generator)

    if out.ndim == 1:
        local_tensor(out).fill_(not name.endswith("bias"))
    elif out.ndim == 3:
        for index, row in enumerate(local_tensor(out), local_region(out)[0].start):
            row.copy_(draw(f"{name} {index}", row.shape))
    else:
        whole = draw(name, out.shape)
        if name.endswith("embed_tokens.weight") and (pad := model.get_input_embeddings().padding_idx) is not None:
            whole[pad] = 0
        copy_shard(out, whole)
