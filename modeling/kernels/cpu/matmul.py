"""The blocked matmul of every projection: `x @ weight.T` for a block of tokens and a block of the weight's rows."""

import functools
from typing import Any

import numpy as np
import torch
from numba import types
from numba.extending import overload

from mla_moe.modeling.kernels.cpu import buffers
from mla_moe.modeling.kernels.cpu.emitter import HAS_AVX512
from mla_moe.modeling.kernels.cpu.stages import HELPER_OPTIONS, call_stage, helper
from mla_moe.modeling.kernels.cpu.tiles import dot_tile, row_has_nan
from mla_moe.modeling.kernels.fp8 import BLOCK, FP8

# With its operands, a tile of this many tokens by this many rows fills 32 registers or 16.
SIDE = 4 if HAS_AVX512 else 3
ROW_BLOCK = 384  # a multiple of the tile's side and of the vector's lanes
_PREFETCH_BYTES = 4096
_TOKEN_BLOCK_BYTES = 256 * 1024  # stays in the L2 cache while the weights stream past
_MAX_TOKEN_BLOCK = 96
_MAX_INT4_TOKENS = 16

_one, _two, _few = (dot_tile(tokens, SIDE, streaming=True) for tokens in (1, 2, SIDE))
_many = dot_tile(SIDE, SIDE, streaming=False)


@functools.cache
def token_limit(dtype: torch.dtype, stored: torch.dtype) -> float:
    """Beyond this many tokens for each weight, which is `stored` in that type, torch's matmul is faster."""
    if stored is torch.uint8:
        return float("inf")
    if stored is torch.int32:  # int4 is dequantized again for each tile of tokens
        return _MAX_INT4_TOKENS
    capabilities = torch.cpu.get_capabilities()
    if dtype is torch.bfloat16 and (capabilities.get("amx_bf16") or capabilities.get("bf16")):
        return 128 if stored is FP8 else 12  # matrix instructions, which the tiles lack
    return float("inf")


@helper
def task_range(total: int, task: int, tasks: int) -> tuple[int, int]:
    """The range of `total` items that task number `task` of `tasks` takes."""
    return total * task // tasks, total * (task + 1) // tasks


@helper
def token_block(tokens: int, x: np.ndarray) -> int:
    """The block size that splits `tokens` rows of `x` evenly, in blocks that fit the L2 cache."""
    most = min(_MAX_TOKEN_BLOCK, max(4 * SIDE, _TOKEN_BLOCK_BYTES // (x.shape[1] * x.itemsize)))
    blocks = max(1, -(-tokens // most))
    return max(1, -(-tokens // (blocks * SIDE))) * SIDE


@helper
def sums_buffer(tokens: int) -> np.ndarray:
    return buffers.empty(min(tokens, _MAX_TOKEN_BLOCK) + SIDE, ROW_BLOCK + 4)


def gemm(x: np.ndarray, weight: np.ndarray, scales: Any, first: int, last: int, sums: np.ndarray) -> None:
    """`sums[:len(x), :last - first] = x @ weight[first:last].T`, for at most `ROW_BLOCK` rows. Only stages can call it.

    `scales` is None, those of FP8 or int4, or for llama.cpp's blocks the address of their format's own `gemm`.
    """
    raise NotImplementedError


def scales_of(stack: np.ndarray, scales: Any, index: int, rows: int) -> Any:
    """The `scales` of matrix `index` of a `stack` of matrices that have `rows` rows each. Only stages can call it."""
    raise NotImplementedError


@overload(gemm, strict=False, jit_options=HELPER_OPTIONS)
def _gemm_for(x: Any, weight: Any, scales: Any, first: Any, last: Any, sums: Any) -> Any:
    if isinstance(scales, types.Integer):
        return lambda x, weight, scales, first, last, sums: call_stage(scales, first, last, (x, weight, sums))
    return _float_gemm


@overload(scales_of, strict=False, jit_options=HELPER_OPTIONS)
def _scales_for(stack: Any, scales: Any, index: Any, rows: Any) -> Any:
    if isinstance(scales, types.Array):
        block = BLOCK if stack.dtype == types.int8 else 1
        return lambda stack, scales, index, rows: scales[index * -(-rows // block) :]
    return lambda stack, scales, index, rows: scales


def _float_gemm(x: np.ndarray, weight: np.ndarray, scales: Any, first: int, last: int, sums: np.ndarray) -> None:
    tokens, has_nan = len(x), False
    if tokens >= SIDE * SIDE:
        distance = max(SIDE, _PREFETCH_BYTES // (weight.shape[1] * weight.itemsize))
        for row in range(first, last, SIDE):
            for token in range(0, tokens, SIDE):  # each tile fetches a part of the next rows
                _many(x, token, weight, scales, row, row + distance + token * SIDE // tokens, sums, row - first)
            if scales is not None:
                for own in range(row, min(last, row + SIDE)):  # while they are in the L1 cache
                    has_nan |= row_has_nan(weight, own)
    else:
        apart = -(-(last - first) // SIDE)
        for row in range(first, first + apart):
            for token in range(0, tokens, SIDE):
                if tokens - token == 1:
                    has_nan |= _one(x, token, weight, scales, row, apart, sums, row - first)
                elif tokens - token == 2:
                    has_nan |= _two(x, token, weight, scales, row, apart, sums, row - first)
                else:
                    has_nan |= _few(x, token, weight, scales, row, apart, sums, row - first)
    if scales is not None:
        for row in range(first, last if has_nan else first):
            for token in range(tokens if row_has_nan(weight, row) else 0):
                sums[token, row - first] = np.nan
