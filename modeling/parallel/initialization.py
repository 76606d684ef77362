"""Random weights for a model or an adapter that no rank holds whole. Each matrix has a seed, for every layout alike."""

import zlib
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from mla_moe.modeling.compat.torch_internals import local_region
from mla_moe.modeling.parallel.mesh import Mesh, all_gather
from mla_moe.modeling.parallel.plans import copy_shard, local_tensor, split_of


def init_shards(model: Any, tensors: Mapping[str, Tensor], mesh: Mesh) -> None:
    """The distributions are the model's own, and PEFT's default. All ranks take the first one's seed."""
    seed = int(all_gather(torch.tensor(torch.initial_seed() % 2**63, device=mesh.device), mesh.world)[0])

    def draw(label: str, shape: torch.Size) -> Tensor:
        generator = torch.Generator().manual_seed(zlib.crc32(f"{seed} {label}".encode()))
        if ".lora_A." in label:
            return torch.empty(shape).uniform_(-1, 1, generator=generator) / shape[-1] ** 0.5
        std = 1 if ".lora_embedding_B." in label else model.config.initializer_range
        return torch.empty(shape).normal_(std=std, generator=generator)

    for name, out in tensors.items():
        if out.ndim == 1 or ".lora_B." in name or ".lora_embedding_A." in name:
            local_tensor(out).fill_(out.ndim == 1 and not name.endswith("bias"))
        elif split_of(name)[0] == "expert":
            for index, row in enumerate(local_tensor(out), local_region(out)[0].start):
                row.copy_(draw(f"{name} {index}", row.shape))
        else:
            whole = draw(name, out.shape)
            if name.endswith("embed_tokens.weight") and (pad := model.get_input_embeddings().padding_idx) is not None:
                whole[pad] = 0
            copy_shard(out, whole)
