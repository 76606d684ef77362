"""One token times a few rows of a weight: the matrix-vector product of decoding. It is bound by reading the weight."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from mla_moe.modeling.kernels.cuda.formats import Matrix, load_tile

_MAX_BLOCK = 512


def tiling(columns: int) -> dict[str, int]:
    """Few rows to a program, so that every multiprocessor has many loads in flight."""
    block = min(_MAX_BLOCK, triton.next_power_of_2(columns))
    return {"ROWS": _MAX_BLOCK // max(block, 32), "BLOCK": block, "num_warps": 2}


@triton.jit
def partial_dots(
    x: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    FORM: tl.constexpr,
    matrix: tl.tensor,
    rows: tl.tensor,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """[rows, BLOCK] partial sums of `stack[matrix, rows] @ x`. The caller adds them up, after any further terms."""
    sums = tl.zeros([rows.shape[0], BLOCK], tl.float32)
    for start in tl.static_range(0, WIDTH, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        tile = load_tile(values, scales, FORM, matrix, rows[:, None], columns[None, :], HEIGHT, WIDTH)
        sums += tile * tl.load(x + columns, columns < WIDTH, 0.0).to(tl.float32)[None, :]
    return sums


@triton.jit
def _project(
    x: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    FORM: tl.constexpr,
    bias: tl.tensor,
    out: tl.tensor,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    rows, token = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.program_id(1)
    sums = tl.sum(partial_dots(x + token * INPUTS, values, scales, FORM, 0, rows, OUTPUTS, INPUTS, BLOCK), 1)
    if bias is not None:
        sums += tl.load(bias + rows, rows < OUTPUTS).to(tl.float32)
    tl.store(out + token * OUTPUTS + rows, sums, rows < OUTPUTS)


def project(x: Tensor, weight: Matrix, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    """`x @ weight.T + bias`, reading the weight once for each token."""
    outputs, inputs = len(weight.values), x.shape[-1]
    out, tiles = x.new_empty((*x.shape[:-1], outputs), dtype=dtype), tiling(inputs)
    _project[triton.cdiv(outputs, tiles["ROWS"]), x.numel() // inputs](x, *weight, bias, out, outputs, inputs, **tiles)
    return out
