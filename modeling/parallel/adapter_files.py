"""Saves and loads a parallelized model's LoRA adapter, as the single file that PEFT reads."""

import os
import re
import shutil
from pathlib import Path
from typing import Any

import torch.distributed.checkpoint as dcp
from safetensors import safe_open
from safetensors.torch import load_file
from transformers.utils import ADAPTER_SAFE_WEIGHTS_NAME

from mla_moe.modeling.checkpoint.reader import missing_tensors_error
from mla_moe.modeling.parallel.part import Part
from mla_moe.modeling.parallel.plans import copy_shard, is_adapter

PEFT_PREFIX = "base_model.model."


def save_adapter(model: Any, part: Part, folder: str | os.PathLike[str], **options: Any) -> None:
    """`save_pretrained` for `model`, a `PeftModel`, whose own would miss the other pipeline stages."""
    staging = Path(folder, "partial-adapter")
    if is_first := part.mesh.world.get_local_rank() == 0:
        shutil.rmtree(staging, ignore_errors=True)  # the writer would merge in what an interrupted save has left
    part.mesh.any()
    own = {name: each.detach() for name, each in part.tensors().items() if is_adapter(name) or each.requires_grad}
    writer = dcp.HuggingFaceStorageWriter(str(staging), save_distributed=True, enable_consolidation=True)
    dcp.save(own, storage_writer=writer)
    if is_first:
        merged = load_file(next(staging.glob("*.safetensors"))).items()
        options["state_dict"] = {PEFT_PREFIX + name: each.flatten(min(1, each.ndim - 1)) for name, each in merged}
        type(model).save_pretrained(model, os.fspath(folder), **options)
        shutil.rmtree(staging)
    part.mesh.any()


def load_adapter(model: Any, part: Part, folder: Path) -> None:
    """Load `part`'s shards of the active adapter of `model` from `folder`."""
    marker = re.compile(rf"\.(modules_to_save\.)?{re.escape(model.active_adapter)}(?=\.)")
    with safe_open(folder / ADAPTER_SAFE_WEIGHTS_NAME, framework="pt") as file:
        stored = set(file.keys())
        for name, out in part.tensors().items():
            if marker.search(name) or out.requires_grad:
                if (key := PEFT_PREFIX + marker.sub("", name)) not in stored:
                    raise missing_tensors_error(str(folder), [key])
                copy_shard(out, file.get_tensor(key))
