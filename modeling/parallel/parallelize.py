"""Parallelizes a model from outside, in a fixed order: pipeline, then expert and tensor parallelism, then FSDP.

A placeholder tensor, as `loading_hollow()` makes them, is like a meta tensor: a shape and a dtype with no weights.
"""

import os
from collections import defaultdict
from functools import partial
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from accelerate import PartialState
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from transformers.utils.logging import tqdm

from mla_moe.configuration import MlaMoeConfig
from mla_moe.modeling.checkpoint.loading import hollow, is_hollow
from mla_moe.modeling.heads import MlaMoeForCausalLM
from mla_moe.modeling.parallel.adapter_files import save_adapter
from mla_moe.modeling.parallel.collectives import all_reduce
from mla_moe.modeling.parallel.dispatch import ExpertDispatcher
from mla_moe.modeling.parallel.fsdp import shard_layer, shard_root
from mla_moe.modeling.parallel.layout import Layout
from mla_moe.modeling.parallel.loading import init_shards, read_shard
from mla_moe.modeling.parallel.mesh import Mesh, RankGroup, world_size
from mla_moe.modeling.parallel.part import Part, part_of
from mla_moe.modeling.parallel.pipeline import Pipeline
from mla_moe.modeling.parallel.placement import ExpertPlacement
from mla_moe.modeling.parallel.tensor_shards import (
    ShardSpec,
    TensorShard,
    layer_of,
    region_of,
    set_expert_count,
    sizes_of,
    spec_of,
    tensors_of,
)
from mla_moe.modeling.pretrained import loading_hollow
from mla_moe.modeling.quantization import format_holding

Model = TypeVar("Model", bound=nn.Module)

_FINDING_FILES = ("revision", "token", "subfolder", "cache_dir", "local_files_only")


def _init_distributed() -> torch.device:
    """Join torchrun's job, unless the caller has made a process group. Returns this rank's device."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if not dist.is_initialized():
        return PartialState(cpu=accelerator is None).device
    if accelerator is None or dist.get_backend() == "gloo":
        return torch.device("cpu")
    return torch.device(accelerator.type, torch.accelerator.current_device_index())


def check_source(source: str | os.PathLike[str], layout: Layout, ranks: int, options: dict[str, Any]) -> None:
    """Check `layout` on `ranks` against the config at `source`, given `from_pretrained`'s `options`."""
    finding = {name: options[name] for name in _FINDING_FILES if name in options}
    layout.check(MlaMoeConfig.from_pretrained(source, **finding), ranks)


def load_part(source: str | os.PathLike[str], layout: Layout, **options: Any) -> MlaMoeForCausalLM:
    """Load only this rank's part of a model. Every rank calls it.

    Args:
        source: A folder or hub id.
        layout: How to parallelize the model.
        options: Passed on to `from_pretrained`.
    """
    device = _init_distributed()
    check_source(source, layout, world_size(), options)
    with loading_hollow():
        return distribute(MlaMoeForCausalLM.from_pretrained(source, **options), layout, device)


def new_placeholder_model(config: MlaMoeConfig) -> MlaMoeForCausalLM:
    """An untrained model of `config` with placeholder tensors. `distribute` initializes each rank's shards."""
    with torch.device("meta"):
        model = MlaMoeForCausalLM(config).to(config.dtype)
    for name, tensor in tensors_of(model).items():
        empty = hollow(tensor.shape, tensor.dtype)
        _replace(model, [name], nn.Parameter(empty) if isinstance(tensor, nn.Parameter) else empty)
    model.tie_weights()
    model.unread = None
    return model


def distribute(model: Model, layout: Layout, device: torch.device | None = None, in_fp32: bool = False) -> Model:
    """Parallelize a model in place, keeping only this rank's shards, and return it. Every rank calls it.

    Args:
        model: A causal language model, which may have a LoRA adapter. Placeholder tensors are read from its checkpoint,
            or initialized if it is new.
        layout: How to parallelize it.
        device: This rank's device. By default torchrun's job is joined to find it.
        in_fp32: Whether to cast the tensors that are not quantized to fp32.
    """
    inner = _inner_model(model)
    mesh = Mesh(layout, inner.config, device or _init_distributed())
    tensors, names = tensors_of(inner), defaultdict[Tensor, list[str]](list)
    for name, tensor in tensors.items():
        names[tensor].append(name)
    specs = {own[0]: spec_of(own[0], tensor.shape, inner.config.n_routed_experts) for tensor, own in names.items()}
    aliases, unread = {own[0]: own for own in names.values()}, {name for name in specs if is_hollow(tensors[name])}
    # PEFT's copy of a module of placeholders has storage of its own, filled with NaN.
    unread |= {name for name in specs if unread and ".modules_to_save." in name and tensors[name].isnan().all()}
    if unread and "unread" not in vars(inner):
        raise ValueError("A copy of a hollow model has no files to read. Pass a path, or load the model whole.")
    _check_tensors(tensors, specs, unread, layout)
    del names  # so that each whole tensor is freed as it is replaced

    held, by_layer = layout.layers_on(inner.config, mesh.pipeline.index), defaultdict[int | None, list[str]](list)
    for name in specs:
        by_layer[layer_of(name)].append(name)
    for index in (*range(len(inner.model.layers)), None):
        for name in by_layer[index]:
            _replace(inner, aliases[name], _local_slice(tensors.pop(name), specs[name], mesh, index in held, in_fp32))
        if layout.sharded_parallel > 1 and index is not None and index in held:
            shard_layer(inner.model.layers[index], mesh)
    if layout.sharded_parallel > 1:
        shard_root(inner, mesh)

    shards = {}
    for name, tensor in tensors_of(inner).items():
        if name in specs and layer_of(name) in held:
            spec, sharded = specs[name], isinstance(tensor, DTensor)
            shards[name] = TensorShard(tensor, aliases[name], spec, region_of(spec, mesh, sharded), sharded)
    part = Part(inner, mesh, shards)
    _materialize(part, {name: out for name, out in part.tensors().items() if name in unread})
    _add_collectives(part)
    if model is not inner and hasattr(model, "peft_config"):
        vars(model)["save_pretrained"] = partial(save_adapter, model, part)
    return model


def _inner_model(model: nn.Module) -> Any:
    inner = next((module for module in model.modules() if isinstance(module, MlaMoeForCausalLM)), None)
    if inner is None:
        raise ValueError(f"Only a causal language model of mla-moe can be parallelized, not a {type(model).__name__}.")
    if part_of(inner) is not None:
        raise ValueError("The model has been parallelized already.")
    for adapter in getattr(model, "peft_config", {}).values():
        if adapter.peft_type != "LORA" or adapter.use_dora or adapter.lora_bias or adapter.trainable_token_indices:
            raise ValueError(
                "Of PEFT's methods, only plain LoRA can be parallelized: no DoRA, lora_bias or trainable tokens."
            )
    return inner


def _check_tensors(tensors: dict[str, Tensor], specs: dict[str, ShardSpec], unread: set[str], layout: Layout) -> None:
    for name, spec in specs.items():
        tensor, ranks = tensors[name], layout.tensor_parallel
        format = format_holding(tensor) if ranks > 1 and spec.axis == "tensor" else None
        if format and spec.shape[spec.dim] % (ranks * format.block[spec.dim]):
            raise ValueError(f"tensor_parallel ({ranks}) would cut through the {format.title} blocks of {name}.")
        if unread and name not in unread and tensor.isnan().any():
            raise ValueError(f"{name} was made from weights that had not been read. Load the model whole, and pass it.")


def _local_slice(tensor: Tensor, spec: ShardSpec, mesh: Mesh, held: bool, in_fp32: bool) -> Tensor:
    """This rank's slice of a tensor, before FSDP. Other pipeline stages' tensors become placeholders."""
    dtype = torch.float32 if in_fp32 and not format_holding(tensor) else tensor.dtype
    own, region = hollow(tensor.shape, dtype, mesh.device), region_of(spec, mesh, sharded=False)
    if held:
        own = own.new_empty(sizes_of(region))
        if not is_hollow(tensor):
            own.copy_(tensor.detach().view(spec.shape)[region])
        own = own.flatten(tensor.ndim - 1)
    return nn.Parameter(own, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else own


def _replace(model: nn.Module, names: list[str], tensor: Tensor) -> None:
    for name in names:
        module, _, own_name = name.rpartition(".")
        setattr(model.get_submodule(module), own_name, tensor)


def _materialize(part: Part, outs: dict[str, Tensor]) -> None:
    if (reader := vars(part.model).pop("unread", None)) is None:
        init_shards(part.model, part.shards, outs)
        return
    for name, out in tqdm(outs.items(), desc="Reading this rank's part", disable=part.mesh.world.index > 0):
        read_shard(reader, part.shards[name], out)


def _add_collectives(part: Part) -> None:
    """Add the all-reduces and the expert dispatchers. These also turn off the replay of decode steps."""
    mesh, backbone = part.mesh, part.model.base_model
    experts = backbone.config.n_routed_experts
    for index, layer in enumerate(backbone.layers):
        if len(mesh.tensor) > 1:
            layer.self_attn.register_forward_hook(partial(_all_reduce_attention, mesh.tensor))
        if layer.is_moe and len(mesh.tensor) * len(mesh.expert) > 1:
            set_expert_count(layer.mlp.experts, experts // len(mesh.expert))
            dispatcher = ExpertDispatcher(layer.mlp, part.dispatcher, ExpertPlacement(experts, mesh.device))
            layer.mlp.dispatcher = part.moe_layers[index] = dispatcher
        elif len(mesh.tensor) > 1:
            layer.mlp.register_forward_hook(lambda _, __, out: all_reduce(out, mesh.tensor))
    backbone.may_be_under_ddp = False
    if len(mesh.pipeline) > 1:
        part.model.forward = Pipeline(part.model, mesh)


def _all_reduce_attention(peers: RankGroup, attention: Any, _: Any, output: tuple[Any, ...]) -> tuple[Any, ...]:
    out, *others = output
    if (bias := attention.o_proj.bias) is not None:  # every rank has added it
        out = out - bias.to(out.dtype) * (1 - 1 / len(peers))
    return all_reduce(out, peers), *others
