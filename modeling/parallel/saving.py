"""Saves a parallelized model as an ordinary checkpoint, in a folder that every rank must be able to reach.

An expert is written by a rank that holds it. Other tensors are all-gathered one at a time, and written round-robin by
layer. So no rank ever holds more than its own shards and one file.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from transformers import PreTrainedModel
from transformers.utils.logging import tqdm

from mla_moe.modeling.checkpoint.layout import mtp_copy_names, released_views
from mla_moe.modeling.checkpoint.shards import ShardWriter, publish
from mla_moe.modeling.parallel.loading import global_expert_name
from mla_moe.modeling.parallel.mesh import Mesh
from mla_moe.modeling.parallel.tensor_shards import TensorShard, layer_of
from mla_moe.modeling.quantization import format_holding


def _gather_full(shard: TensorShard, tensor: Tensor, mesh: Mesh) -> Tensor:
    tensor, spec = tensor.to(mesh.device), shard.spec
    holders = getattr(mesh, spec.axis or "tensor")
    if shard.sharded:
        peers = mesh.fsdp_group(spec.axis)
        rows = spec.shape[0] // (len(holders) if spec.axis and not spec.dim else 1)
        padding = (0, 0) * (tensor.ndim - 1) + (0, -(-rows // len(peers)) - len(tensor))
        tensor = torch.cat(peers.all_gather(F.pad(tensor, padding)))[:rows]
    return torch.cat(holders.all_gather(tensor), spec.dim) if spec.axis else tensor


def write_model(
    model: PreTrainedModel, mesh: Mesh, shards: Mapping[str, TensorShard], tensors: Mapping[str, Tensor], folder: Path
) -> None:
    """Write `model` to `folder`. All ranks of `mesh` call this, with one in `tensors` for each of their `shards`."""
    if mesh.world.all_reduce(torch.tensor(int(any(map(format_holding, tensors.values()))), device=mesh.device)):
        raise ValueError("A sharded model with quantized weights cannot be saved. They never change: save its adapter.")
    folder.mkdir(parents=True, exist_ok=True)
    writer, copies = ShardWriter(folder, mesh.world.index), mtp_copy_names(model.base_model)
    for name, shard in tqdm(shards.items(), desc="Writing this rank's part", disable=mesh.world.index > 0):
        owner, (module, _, stack) = layer_of(name) or 0, name.rpartition(".")
        if shard.spec.axis == "expert" and not model.config.stacks_experts:
            replicas = mesh.replicas["expert", shard.sharded]
            for key, view in released_views(stack, tensors[name]) if owner % len(replicas) == replicas.index else ():
                writer.add({f"{module}.{global_expert_name(key, shard)}": view})
            continue
        full = _gather_full(shard, tensors[name], mesh)
        if owner % len(mesh.stage) == mesh.stage.index:
            writer.add({name: full})
            for copy, original in copies.items():
                if original in shard.names or f"model.{original}" in shard.names:
                    writer.add({f"model.{copy}": full})
    written: list[Any] = [writer.flush()] * len(mesh.world)
    if len(mesh.world) > 1:
        dist.all_gather_object(written, writer.written, mesh.world.group)
    if mesh.world.index == 0:
        publish(folder, {file: sizes for own in written for file, sizes in own.items()})
        model.config.architectures = [type(model).__name__.removeprefix("FSDP")]
        model.config.dtype = model.dtype
        model.generation_config.save_pretrained(folder)
        model.config.save_pretrained(folder)
    mesh.barrier()
