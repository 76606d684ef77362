"""The stage before a matmul with llama.cpp's blocks: quantizing the activations."""

import numpy as np
import torch
from torch import Tensor

from mla_moe.modeling.kernels.cpu.integers import GROUP, GROUP_WORDS, quantize_group
from mla_moe.modeling.kernels.cpu.matmul import task_range
from mla_moe.modeling.kernels.cpu.operands import Matrix, task_count
from mla_moe.modeling.kernels.cpu.stages import Call, Stage
from mla_moe.modeling.kernels.cpu.tape import scratch


@Stage
def _quantize(task: int, tasks: int, x: np.ndarray, out: np.ndarray) -> None:
    for row in range(*task_range(len(x), task, tasks)):
        for group in range(x.shape[1] // GROUP):
            quantize_group(x, row, group, out)


def operand_for(matrix: Matrix, x: Tensor) -> tuple[Tensor, list[Call]]:
    """What `gemm` takes in place of `x` with this matrix, and the calls that make it."""
    if matrix[0].dtype is not torch.uint8:
        return x, []
    tokens = x.numel() // x.shape[-1]
    out = scratch("quantized", (tokens, x.shape[-1] // GROUP * GROUP_WORDS), torch.int32)
    return out, [_quantize(task_count(4 * x.numel(), tokens), x, out)]
