"""Parallelizes a model from outside, in a fixed order: pipeline, then expert and tensor parallelism, then FSDP.

A placeholder tensor, as `loading_hollow()` makes them, is like a meta tensor: a shape and a dtype with no weights.
"""

import os
from collections.abc import Iterable
from functools import partial
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from accelerate import PartialState
from torch import Tensor, nn
from torch.distributed.tensor.parallel import parallelize_module

from mla_moe.configuration import MlaMoeConfig
from mla_moe.modeling.checkpoint.loading import hollow, is_hollow
from mla_moe.modeling.heads import MlaMoeForCausalLM
from mla_moe.modeling.parallel import plans
from mla_moe.modeling.parallel.adapter_files import save_adapter
from mla_moe.modeling.parallel.checkpoints import load_model
from mla_moe.modeling.parallel.dispatch import ExpertDispatcher
from mla_moe.modeling.parallel.fsdp import shard_layer, shard_root
from mla_moe.modeling.parallel.initialization import init_shards
from mla_moe.modeling.parallel.layout import Layout
from mla_moe.modeling.parallel.mesh import Mesh, world_size
from mla_moe.modeling.parallel.part import Part, part_of
from mla_moe.modeling.parallel.placement import ExpertPlacement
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
    for name, tensor in plans.tensors_of(model).items():
        plans.replace_tensor(model, name, hollow(tensor.shape, tensor.dtype))
    model.tie_weights()
    model.unread = None
    return model


def distribute(model: Model, layout: Layout, device: torch.device | None = None, in_fp32: bool = False) -> Model:
    """Parallelize a model in place, keeping only this rank's shards, and return it. Every rank calls it.

    Args:
        model: A causal language model, which may have a LoRA adapter. Placeholder tensors are read from its checkpoint,
            or initialized if it is new. LoRA factors on the meta device are initialized.
        layout: How to parallelize it.
        device: This rank's device. By default torchrun's job is joined to find it.
        in_fp32: Whether to cast the tensors that are not quantized to fp32.
    """
    inner = _inner_model(model)
    part = Part(inner, Mesh(layout, inner.config, device or _init_distributed()))
    sources, experts = _tensors_with_values(inner, layout), inner.config.n_routed_experts
    firsts = {weight: name for name, weight in inner.named_parameters()}
    tied = {name: firsts[each] for name, each in inner.named_parameters(remove_duplicate=False) if name != firsts[each]}
    del firsts
    for name, tensor in plans.tensors_of(inner).items():
        # PEFT keeps the experts' second factor as a matrix, but the experts are its innermost dimension.
        shape = (len(tensor), tensor.shape[1] // experts, experts) if plans.split_of(name)[1] == 2 else tensor.shape
        dtype = torch.float32 if in_fp32 and not format_holding(tensor) else tensor.dtype
        plans.replace_tensor(inner, name, hollow(shape, dtype, part.mesh.device))
    unread = part.tensors().keys() - sources.keys() - tied.keys()
    for index, layer in enumerate(inner.model.layers):
        if index in part.layers:
            _parallelize_layer(part, index, layer)
            _fill(plans.tensors_of(layer, f"model.layers.{index}"), sources)
    _allocate(inner, [name for name in part.tensors() if plans.layer_of(name) is None])
    for name, first in tied.items():
        inner.get_submodule(name.removesuffix(".weight")).weight = inner.get_parameter(first)
    if layout.sharded_parallel > 1:
        shard_root(inner, part.mesh)
    _fill(part.tensors(), sources)
    _read_or_init(part, {name: tensor for name, tensor in part.tensors().items() if name in unread})
    inner.part, inner.model.may_be_under_ddp = part, False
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


def _tensors_with_values(model: Any, layout: Layout) -> dict[str, Tensor]:
    """The tensors that are no placeholders. This also checks that all of them can be split."""
    tensors, ranks = plans.tensors_of(model), layout.tensor_parallel
    sources = {name: tensor for name, tensor in tensors.items() if not (is_hollow(tensor) or tensor.is_meta)}
    if absent := [name for name, each in tensors.items() if each.is_meta and ".lora_" not in name]:
        raise ValueError(f"{absent[0]} is on the meta device. Load the model whole, or under loading_hollow().")
    if (is_unread := any(map(is_hollow, tensors.values()))) and "unread" not in vars(model):
        raise ValueError("A copy of a hollow model has no files to read. Pass a path, or load the model whole.")
    for name, tensor in tensors.items():
        (axis, dim), format = plans.split_of(name), format_holding(tensor)
        if format and ranks > 1 and axis == "tensor" and tensor.shape[dim] % (ranks * format.block[dim]):
            raise ValueError(f"tensor_parallel ({ranks}) would cut through the {format.title} blocks of {name}.")
        if is_unread and name in sources and tensor.isnan().any():
            if not (".modules_to_save." in name and tensor.isnan().all()):  # that is PEFT's copy of a placeholder
                raise ValueError(f"{name} was made from weights that had not been read. Load the model whole.")
            del sources[name]
    return sources


def _parallelize_layer(part: Part, index: int, layer: Any) -> None:
    """The hooks and the dispatcher also turn off the replay of decode steps."""
    mesh, experts = part.mesh, part.model.config.n_routed_experts
    if mesh.tensor.size() > 1:
        blocks = "self_attn", "mlp.shared_experts" if layer.is_moe else "mlp"
        parallelize_module(layer, mesh.tensor, {path: plans.TensorParallel(path) for path in blocks})
    if layer.is_moe and mesh.expert.size() > 1:
        parallelize_module(layer, mesh.expert, {"mlp.experts": plans.Sharded("mlp.experts")})
        plans.set_expert_count(layer.mlp.experts, experts // mesh.expert.size())
    if layer.is_moe and mesh.tensor.size() * mesh.expert.size() > 1:
        dispatcher = ExpertDispatcher(layer.mlp, part.dispatcher, ExpertPlacement(experts, mesh.device))
        layer.mlp.dispatcher = part.moe_layers[index] = dispatcher
    _allocate(layer, plans.tensors_of(layer))
    if mesh.layout.sharded_parallel > 1:
        shard_layer(layer, mesh)


def _allocate(module: nn.Module, names: Iterable[str]) -> None:
    tensors = plans.tensors_of(module)
    for name in (name for name in names if is_hollow(tensors[name])):
        plans.replace_tensor(module, name, tensors[name].new_empty(tensors[name].shape))


def _fill(tensors: dict[str, Tensor], sources: dict[str, Tensor]) -> None:
    """Each whole tensor is freed as soon as its shard is copied."""
    for name in tensors.keys() & sources.keys():
        plans.copy_shard(tensors[name], sources.pop(name))


def _read_or_init(part: Part, tensors: dict[str, Tensor]) -> None:
    if (reader := vars(part.model).pop("unread", None)) is not None:
        stored = {name: tensors.pop(name) for name in list(tensors) if ".lora_" not in name}
        load_model(stored, reader, part.model.config.tie_word_embeddings)
    init_shards(part.model, tensors, part.mesh)
