"""torch's hook tables, version counters and unlisted operators."""

import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, parallel
from torch.nn.modules import module as torch_module

from mla_moe.modeling.compat import expose, require

require(nn.Module(), "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
require(nn.Module(), "_parameters", "_buffers")
require(torch_module, "_global_forward_hooks", "_global_forward_pre_hooks")
require(Tensor, "_version")
require(DTensor, "__create_chunk_list__")
require(torch._C, "_are_functorch_transforms_active")
require(torch.ops.aten, "_scaled_dot_product_flash_attention_for_cpu")

# Every move or cast of a module goes through `convert_tensors(convert, recurse)`.
ConvertibleModule = expose(nn.Module, convert_tensors="_apply")

# `parallelize_module` calls `apply(module, mesh)`.
ParallelStyle = expose(parallel.ParallelStyle, apply="_apply")

CPU_FLASH_ATTENTION = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default

is_in_func_transform = torch._C._are_functorch_transforms_active  # such as `torch.func.grad` or `vmap`


def forward_hooks(module: nn.Module) -> Iterator[Callable[..., Any]]:
    """The hooks that run before or after a call of `module`, global ones included."""
    own = module._forward_pre_hooks, module._forward_hooks
    for hooks in (*own, torch_module._global_forward_pre_hooks, torch_module._global_forward_hooks):
        yield from hooks.values()


def has_hooks(module: nn.Module) -> bool:
    """The hooks that transformers records outputs with don't count: they stay installed, but act only on request."""
    hooks = module._forward_hooks
    return bool(
        (hooks and any(getattr(hook, "__name__", None) != "output_capturing_hook" for hook in hooks.values()))
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or torch_module._global_forward_hooks
        or torch_module._global_forward_pre_hooks
    )


def is_unhooked(module: nn.Module) -> bool:
    """Whether a call runs only its class's `forward`, which accelerate's offloading, for one, replaces."""
    return "forward" not in module.__dict__ and not has_hooks(module)


def own_tensors(module: nn.Module) -> list[Tensor]:
    """Its parameters and buffers, without its children's. The public iterators take ten times as long."""
    return [each for each in (*module._parameters.values(), *module._buffers.values()) if each is not None]


@contextmanager
def substituting(modules: Iterable[nn.Module], substitute: Callable[[Tensor], Tensor]) -> Iterator[None]:
    """Within the block, each parameter and buffer is what `substitute` returns for it, which may be a plain tensor."""
    tables: list[Any] = [table for each in modules for table in (each._parameters, each._buffers) if table]
    originals = [dict(table) for table in tables]
    try:
        for table in tables:
            table.update({name: substitute(each) for name, each in table.items() if each is not None})
        yield
    finally:
        for table, original in zip(tables, originals, strict=True):
            table.update(original)


@contextmanager
def reducing_by_dimension() -> Iterator[None]:
    """Within the block, no rank advises flattening the mesh. That would take more process groups, for little data."""

    def is_news(record: logging.LogRecord) -> bool:
        return "sequential" not in record.getMessage()

    (logger := logging.getLogger("torch.distributed.tensor._redistribute")).addFilter(is_news)
    try:
        yield
    finally:
        logger.removeFilter(is_news)


def local_region(tensor: Tensor) -> tuple[slice, ...]:
    """Where a DTensor's local shard lies in the whole, as torch's checkpoints find it. A plain tensor is whole."""
    if not isinstance(tensor, DTensor):
        return tuple(slice(0, size) for size in tensor.shape)
    [chunk] = tensor.__create_chunk_list__()
    return tuple(slice(start, start + size) for start, size in zip(chunk.offsets, chunk.sizes, strict=True))


def count_writes(tensors: Iterable[Tensor]) -> int:
    """How often torch has written to these tensors in place."""
    return sum(tensor._version for tensor in tensors if not tensor.is_inference())


def onednn_linear(x: Tensor, weight: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, weight, None, "none", [], "")
