"""Loads and saves a parallelized model in the released layout. To save, every rank must be able to reach the folder."""

import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.filesystem import FileSystem
from transformers.utils.logging import tqdm

from mla_moe.modeling.checkpoint.layout import STACKS, mtp_copy_names, released_views
from mla_moe.modeling.checkpoint.reader import CheckpointReader, missing_tensors_error
from mla_moe.modeling.checkpoint.shards import ShardWriter, publish
from mla_moe.modeling.compat.torch_internals import local_region
from mla_moe.modeling.parallel.mesh import Mesh
from mla_moe.modeling.parallel.plans import copy_shard, layer_of, local_tensor, name_in_files, split_of, whole_tensor
from mla_moe.modeling.quantization import format_holding, split_suffix

_TIED = {"embed_tokens.weight": "lm_head.weight", "lm_head.weight": "embed_tokens.weight"}


class _OnlyFiles(FileSystem):
    """torch's reader would take every safetensors file in the folder, whatever the index says."""

    def __init__(self, files: set[Path]) -> None:
        self.files = files

    def ls(self, _: Any) -> list[str]:
        return sorted(map(str, self.files))


def read_shards(tensors: dict[str, Any], storage: dcp.StorageReader) -> None:
    """`dcp.load`, by each rank for itself."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is disabled")
        dcp.load(tensors, storage_reader=storage, no_dist=True)


def _as_in_files(name: str, tensor: Tensor) -> Iterator[tuple[str, Tensor]]:
    """A stack's local experts, under their numbers in the model. Any other tensor is as it is."""
    module, _, stack = name.rpartition(".")
    if split_suffix(stack)[0] not in STACKS:
        yield name, tensor
        return
    first = local_region(tensor)[0].start
    for key, view in released_views(stack, local_tensor(tensor)):
        place, _, rest = key.partition(".")
        yield f"{module}.{first + int(place)}.{rest}", view


def load_model(tensors: Mapping[str, Tensor], reader: CheckpointReader, is_tied: bool) -> None:
    """Read this rank's shards into `tensors`. torch's reader cannot quantize, so what changes format is read whole."""
    folder, as_stored = next(iter(reader.shards.values())).parent, dict[str, Tensor]()
    for own_name, tensor in tensors.items():
        key = name_in_files(own_name)
        key = _TIED.get(key, key) if is_tied and key not in reader.slices else key
        for name, out in [(key, tensor)] if split_suffix(key)[0] in reader.slices else _as_in_files(key, tensor):
            if split_suffix(name)[0] not in reader.slices:
                raise missing_tensors_error(str(folder), [name])
            is_direct = not (reader.needs_conversion(name, out.dtype) or reader.full_names[name] in as_stored)
            whole = None if is_direct else reader.read(name, out.dtype)
            if (shape := reader.shape(name) if whole is None else tuple(whole.shape)) != out.shape:
                raise ValueError(f"{name} in {folder} has shape {shape}, not {tuple(out.shape)}.")
            if whole is not None:
                copy_shard(out, whole)
            elif out.numel():
                as_stored[reader.full_names[name]] = out.detach()
    storage = dcp.HuggingFaceStorageReader(str(folder))
    storage.fs = _OnlyFiles(set(reader.shards.values()))
    read_shards(as_stored, storage)


def save_model(model: Any, tensors: Mapping[str, Tensor], mesh: Mesh, folder: Path) -> None:
    """An expert is written by a rank that holds it. Other tensors are gathered one at a time, and dealt out by layer.

    torch's Hugging Face writer would write every byte twice, as shards and then merged, and need the disk for both.
    """
    if mesh.any(any(map(format_holding, tensors.values()))):
        raise ValueError("A sharded model with quantized weights cannot be saved. They never change: save its adapter.")
    folder.mkdir(parents=True, exist_ok=True)
    rank, replicas = mesh.world.get_local_rank(), mesh.sparse["replicate"]
    writer, copies = ShardWriter(folder, rank), mtp_copy_names(model.base_model)
    for name, tensor in tqdm(tensors.items(), desc="Writing this rank's part", disable=rank > 0):
        owner, key = layer_of(name) or 0, name_in_files(name)
        if split_of(name)[0] == "expert" and not model.config.stacks_experts:
            is_own = owner % replicas.size() == replicas.get_local_rank()
            for each, view in _as_in_files(name, tensor) if is_own else ():
                writer.add({each: view})
            continue
        whole, keys = whole_tensor(tensor.to(mesh.device)), (key, model.config.tie_word_embeddings and _TIED.get(key))
        if (owner - rank) % mesh.dense.size() == 0:
            for each in name, *(f"model.{copy}" for copy, original in copies.items() if original in keys):
                writer.add({each: whole})
    written: list[Any] = [writer.flush()] * mesh.world.size()
    if len(written) > 1:
        dist.all_gather_object(written, writer.written)
    if rank == 0:
        publish(folder, {file: sizes for own in written for file, sizes in own.items()})
        model.config.architectures, model.config.dtype = [type(model).__name__.removeprefix("FSDP")], model.dtype
        model.generation_config.save_pretrained(folder)
        model.config.save_pretrained(folder)
    mesh.any()
