"""Checks and prepares a kernel's operands. Stages get raw pointers, so every shape must be checked first."""

import torch
from torch import Tensor, nn

from mla_moe.modeling.kernels.cpu.ggml_matmul import gemm_address
from mla_moe.modeling.kernels.fp8 import FP8, BlockScaled, scales_shape
from mla_moe.modeling.kernels.ggml import LAYOUTS, GgmlWeight, MixedParts
from mla_moe.modeling.kernels.int4 import GROUP, Int4Weight
from mla_moe.modeling.kernels.weights import Weight

DTYPES = (torch.float32, torch.bfloat16)
Matrix = tuple[Tensor, Tensor | int | None]  # the `weight` and `scales` of `gemm`

_MIN_TASK_WORK = 2**14  # multiplications; a smaller task costs more to schedule than to run
_EVEN_TASK_WORK = 2**19  # from here on, extra tasks balance the load between threads
_TASKS_PER_THREAD, _STREAMING_TASKS_PER_THREAD = 8, 2


def is_plain(tensor: Tensor, dtype: torch.dtype) -> bool:
    kind = type(tensor)
    return (kind is Tensor or kind is nn.Parameter) and tensor.dtype is dtype and tensor.is_cpu


def readable(dtype: torch.dtype, *tensors: Tensor) -> bool:
    """Whether each tensor is plain, contiguous CPU memory of this dtype."""
    return all(is_plain(tensor, dtype) and tensor.is_contiguous() for tensor in tensors)


def activations(x: Tensor, width: int) -> Tensor | None:
    """`x` with contiguous rows, or None unless it is fp32 or bf16 with this `width`. A column slice is not copied."""
    if x.dtype not in DTYPES or not is_plain(x, x.dtype) or not width or x.shape[-1:] != (width,):
        return None
    if x.is_contiguous():
        return x
    rows = x.reshape(-1, width)
    return rows if rows.stride(1) == 1 else rows.contiguous()


def _blocks(weight: GgmlWeight, shape: tuple[int, ...]) -> Matrix | None:
    fits = weight.kind in LAYOUTS and is_plain(weight.blocks, torch.uint8) and weight.shape == shape
    return (weight.blocks, gemm_address(weight.kind)) if fits else None


def weights(weight: Weight, dtype: torch.dtype, shape: tuple[int, ...], parts: int = 1) -> Matrix | None:
    """`weight` as stages take it, or None unless it has this `shape` and suits activations of `dtype`.

    `parts` counts the matrices that are stacked in it, each with its own FP8 blocks.
    """
    if isinstance(weight, Tensor):
        return (weight, None) if weight.shape == shape and readable(dtype, weight) else None
    if isinstance(weight, GgmlWeight):
        return _blocks(weight, shape) if weight.blocks.is_contiguous() else None
    if isinstance(weight, Int4Weight):
        (words, scales), groups = weight, (*shape[:-1], shape[-1] / GROUP)
        fits = weight.shape == shape and scales.shape == groups and scales.dtype in DTYPES
        return weight if fits and readable(torch.int32, words) and readable(scales.dtype, scales) else None
    if not isinstance(weight, BlockScaled):
        return None
    values, scales = weight.tensors
    fits = values.shape == shape and scales.shape == scales_shape(shape, parts)
    return (values, scales) if fits and readable(FP8, values) and readable(torch.float32, scales) else None


def gate_and_up(stack: Weight, dtype: torch.dtype, shape: tuple[int, int, int]) -> tuple[Matrix, Matrix, int] | None:
    """The experts' gates and ups, which each have this `shape`, and how many of the two are in each stack."""
    experts, width, hidden = shape
    if not isinstance(stack, MixedParts):
        both = weights(stack, dtype, (experts, 2 * width, hidden), parts=2)
        return both and (both, both, 2)
    if not stack.blocks.is_contiguous():
        return None
    parts = MixedParts(stack.blocks.flatten(0, 1), stack.kinds).parts()
    gate, up = (_blocks(part, (experts * width, hidden)) for part in parts)
    return gate and up and (gate, up, 1)


def task_count(work: int, most: int, streamed: bool = False) -> int:
    """How many tasks to split `work` multiplications into, up to `most`.

    Blocks that are `streamed` past one token are read faster in long runs, and so in few tasks.
    """
    threads = torch.get_num_threads()
    limit = _STREAMING_TASKS_PER_THREAD if streamed else _TASKS_PER_THREAD
    per_thread = min(limit, work // (threads * _EVEN_TASK_WORK)) if threads > 1 else 1
    return max(1, min(most, work // _MIN_TASK_WORK, threads * max(1, per_thread)))
