"""FSDP2, applied after the other parallelisms: one unit for each layer, one for its experts, and a root unit."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, fully_shard, register_fsdp_forward_method
from torch.distributed.tensor import DTensor

from mla_moe.modeling.checkpoint.loading import is_hollow
from mla_moe.modeling.moe import Experts
from mla_moe.modeling.parallel.mesh import Mesh
from mla_moe.modeling.parallel.plans import is_adapter, run_on_local_shards


class _GatherAsBytes:
    """gloo does not take every dtype that quantized values have."""

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(size, dtype=dtype, device=device)

    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, group: Any, async_op: bool = False) -> Any:
        tensors = output_tensor.view(torch.uint8), input_tensor.view(torch.uint8)
        return dist.all_gather_into_tensor(*tensors, group, async_op)


def is_shardable(name: str) -> bool:
    """Whether FSDP shards the tensor `name`. Routers and adapters are small, and FSDP rejects their other dtype."""
    return not (is_adapter(name) or ".gate." in name)


def _shard(module: nn.Module, ranks: DeviceMesh, mesh: Mesh, ignored: set[nn.Parameter], reshard: bool = True) -> Any:
    # HSDP can put off its all-reduce only while every pass reaches the same weights, and a pipeline's do not.
    is_hybrid = ranks["replicate"].size() > 1 and mesh.pipeline.size() == 1
    ranks = ranks["replicate", "shard"] if is_hybrid else ranks["shard"]
    return fully_shard(module, mesh=ranks, ignored_params=ignored, reshard_after_forward=reshard)


def shard_layer(layer: nn.Module, mesh: Mesh) -> None:
    for experts in (module for module in layer.modules() if isinstance(module, Experts)):
        if mesh.sparse["shard"].size() > 1:
            run_on_local_shards(experts)
            unit = _shard(experts, mesh.sparse, mesh, set())
            if experts.format is not None:
                unit.set_custom_all_gather(_GatherAsBytes())
    outside = ".experts.", "embed_tokens.", "shared_head.head."  # an MTP module's own two run outside its call
    named = layer.named_parameters()
    ignored = {weight for name, weight in named if any(each in name for each in outside) or not is_shardable(name)}
    _shard(layer, mesh.dense, mesh, ignored)


def shard_root(model: Any, mesh: Mesh) -> None:
    """Shard the root unit of `model`: the embedding, the final norm and the head.

    Speculative decoding, the pipeline and TRL's losses use those outside the model's forward pass, so they stay
    unsharded from `unshard_root` until `reshard_root`.
    """
    ignored = {weight for name, weight in model.named_parameters() if is_hollow(weight) or not is_shardable(name)}
    _shard(model, mesh.dense, mesh, ignored | set(model.base_model.layers.parameters()), reshard=False)
    model.set_reshard_after_backward(False, recurse=False)
    model.unshard_root = (lambda _: None).__get__(model)
    register_fsdp_forward_method(model, "unshard_root")
    # PEFT calls the model's `forward` itself, past FSDP's hooks.
    model.base_model.register_forward_pre_hook(
        lambda backbone, _: model.unshard_root() if isinstance(backbone.norm.weight, DTensor) else None
    )


def unshard_root(model: Any) -> None:
    if isinstance(model, FSDPModule):
        model.unshard_root()  # type: ignore[attr-defined]


def reshard_root(model: Any) -> None:
    """Free the root unit of `model`. Call this before its shards change, or the unsharded copy would be stale."""
    if isinstance(model, FSDPModule):
        model.reshard()
