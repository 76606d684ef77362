"""The plans for `parallelize_module`: which tensors become DTensors, and how. All others are replicated.

As in Megatron, attention is split by heads and an MLP by its width, so each needs one all-reduce at its end. A LoRA
factor is split like its weight on the dimension that they share. torch's `ColwiseParallel` and `RowwiseParallel` need
each projection to be called, on a plain weight. Our ops read the weights themselves, to fuse them, absorb `kv_b_proj`
or apply FP8 scales. So a whole block runs on its local shards, as torchtitan's experts do.
"""

import re
from collections.abc import Iterable
from contextlib import AbstractContextManager, ExitStack
from itertools import chain
from typing import Any

from torch import Tensor, nn
from torch.distributed import tensor as dtensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Shard

from mla_moe.modeling.compat.torch_internals import ParallelStyle, local_region, reducing_by_dimension, substituting

_WRAPPERS = re.compile(r"\.(base_layer|original_module|modules_to_save\.[^.]+)(?=\.)")
_MLP = r"mlp\.(shared_experts\.)?"
# For the first pattern that a tensor's name has: the mesh dimension, and the tensor's dimension that it splits.
_SPLITS = {
    r"mlp\.experts\.lora_B": ("expert", 2),
    r"mlp\.experts\.": ("expert", 0),
    rf"(self_attn\.(q|q_b|kv_b)|{_MLP}(gate|up))_proj\.(?!lora_A)": ("tensor", 0),
    rf"(self_attn\.o|{_MLP}down)_proj\.(?!lora_B|bias)": ("tensor", 1),
}


def name_in_files(name: str) -> str:
    """A tensor's `name` as `CheckpointReader` has it: without `model.`, and without PEFT's wrappers."""
    return _WRAPPERS.sub("", name).removeprefix("model.")


def split_of(name: str) -> tuple[str | None, int]:
    return next((split for pattern, split in _SPLITS.items() if re.search(pattern, name_in_files(name))), (None, 0))


def layer_of(name: str) -> int | None:
    return int(name.split(".")[2]) if name.startswith("model.layers.") else None


def is_adapter(name: str) -> bool:
    return ".lora_" in name or ".modules_to_save." in name


def tensors_of(module: nn.Module, prefix: str = "") -> dict[str, Tensor]:
    return dict(chain(module.named_parameters(prefix), module.named_buffers(prefix)))


def local_tensor(tensor: Tensor) -> Tensor:
    """`tensor`, detached, or its local shard if it is a DTensor."""
    return tensor.detach().to_local() if isinstance(tensor, DTensor) else tensor.detach()  # type: ignore[attr-defined]


def whole_tensor(tensor: Tensor) -> Tensor:
    with reducing_by_dimension():
        return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def copy_shard(out: Tensor, whole: Tensor) -> None:
    """Fill `out` from `whole`. `distribute_tensor` would first move all of that to the device."""
    local_tensor(out).copy_(whole.detach().view(out.shape)[local_region(out)])


def replace_tensor(module: nn.Module, name: str, new: Tensor) -> None:
    path, _, own_name = name.rpartition(".")
    old = getattr(owner := module.get_submodule(path), own_name)
    setattr(owner, own_name, nn.Parameter(new, old.requires_grad) if isinstance(old, nn.Parameter) else new)


def set_expert_count(experts: nn.Module, count: int) -> None:
    """Tell `experts` that it now holds `count`. PEFT's wrappers reshape their LoRA factors by that number."""
    for module in experts.modules():
        if hasattr(module, "num_experts"):
            module.num_experts = count  # type: ignore[assignment]


def local_shards(modules: Iterable[nn.Module]) -> AbstractContextManager[None]:
    """Within the block, `modules` hold their DTensors' local shards. Their gradients reach the DTensors."""
    return substituting(modules, lambda tensor: tensor.to_local() if isinstance(tensor, DTensor) else tensor)


def run_on_local_shards(block: nn.Module) -> None:
    running = ExitStack()
    block.register_forward_pre_hook(lambda *_: running.enter_context(local_shards(block.modules())))
    block.register_forward_hook(lambda *_: running.close(), always_call=True)


def all_reduce(partial_sum: Tensor, mesh: DeviceMesh) -> Tensor:
    """Its backward pass is an all-reduce too. So any weight's gradient is the sum over all of its replicas."""
    if mesh.size() == 1:
        return partial_sum
    return DTensor.from_local(partial_sum, mesh, [Partial()]).full_tensor(grad_placements=[Partial()])


class Sharded(ParallelStyle):
    """Gives the block at `path` in a layer empty DTensors, for `distribute` to fill."""

    def __init__(self, path: str) -> None:
        self.path = path

    def apply(self, block: nn.Module, mesh: DeviceMesh) -> nn.Module:
        for name, old in tensors_of(block).items():
            axis, dim = split_of(f"{self.path}.{name}")
            if (axis,) == mesh.mesh_dim_names:
                new = dtensor.empty(old.shape, dtype=old.dtype, device_mesh=mesh, placements=[Shard(dim)])
                replace_tensor(block, name, new)
        return block


class TensorParallel(Sharded):
    """Also runs the block on its shards, and sums its output. The dispatcher sums the shared experts' with its own."""

    def apply(self, block: nn.Module, mesh: DeviceMesh) -> nn.Module:
        self.mesh = mesh
        if not self.path.endswith("shared_experts"):
            block.register_forward_hook(self._sum)
        run_on_local_shards(block)
        return super().apply(block, mesh)

    def _sum(self, block: Any, _: Any, output: Any) -> Any:
        if isinstance(output, Tensor):
            return all_reduce(output, self.mesh)
        out, *others = output
        if (bias := block.o_proj.bias) is not None:  # every rank has added it
            out = out - bias.to(out.dtype) * (1 - 1 / self.mesh.size())
        return all_reduce(out, self.mesh), *others
