"""SwiGLU experts in two launches, with the gather, the activation and the combine fused. An MLP is a single expert."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from mla_moe.modeling.kernels.cuda.formats import matrix_of
from mla_moe.modeling.kernels.cuda.gemv import partial_dots, tiling
from mla_moe.modeling.kernels.weights import Weight

# Each token reads its own experts. With more tokens than this, enough of them share experts for grouping to win.
MAX_TOKENS = 8


@triton.jit
def _expert(chosen: tl.tensor, choice: tl.tensor, EXPERTS: tl.constexpr) -> tl.tensor:
    if chosen is None:
        return 0
    else:
        # A number from a replaced router must not lead outside the weights.
        return tl.minimum(tl.maximum(tl.load(chosen + choice), 0), EXPERTS - 1)


@triton.jit
def _activations(
    x: tl.tensor,
    chosen: tl.tensor,
    gate: tl.tensor,
    gate_scales: tl.tensor,
    GATE_FORM: tl.constexpr,
    up: tl.tensor,
    up_scales: tl.tensor,
    UP_FORM: tl.constexpr,
    out: tl.tensor,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    HIDDEN: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    rows, choice = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.program_id(1)
    first, token = 2 * _expert(chosen, choice, EXPERTS), x + choice // TOP_K * HIDDEN
    second = first if chosen is None else first + 1  # a routed expert has its gate and up in one stack
    gated = partial_dots(token, gate, gate_scales, GATE_FORM, first, rows, WIDTH, HIDDEN, BLOCK)
    lifted = partial_dots(token, up, up_scales, UP_FORM, second, rows, WIDTH, HIDDEN, BLOCK)
    gated, lifted = tl.sum(gated, 1), tl.sum(lifted, 1)
    tl.store(out + choice * WIDTH + rows, gated * tl.sigmoid(gated) * lifted, rows < WIDTH)


@triton.jit
def _combine(
    activations: tl.tensor,
    chosen: tl.tensor,
    gates: tl.tensor,
    down: tl.tensor,
    scales: tl.tensor,
    FORM: tl.constexpr,
    out: tl.tensor,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    HIDDEN: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    rows, token = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.program_id(1)
    sums = tl.zeros([ROWS, BLOCK], tl.float32)
    for slot in tl.static_range(TOP_K):
        choice = token * TOP_K + slot
        expert = _expert(chosen, choice, EXPERTS)
        terms = partial_dots(activations + choice * WIDTH, down, scales, FORM, expert, rows, HIDDEN, WIDTH, BLOCK)
        sums += terms if gates is None else terms * tl.load(gates + choice)
    tl.store(out + token * HIDDEN + rows, tl.sum(sums, 1), rows < HIDDEN)


def _run(x: Tensor, chosen: Any, gates: Any, gate: Any, up: Any, down: Any, experts: int, width: int) -> Tensor | None:
    if gate is None or up is None or down is None:
        return None
    (tokens, top_k), hidden = (1, 1) if chosen is None else chosen.shape, x.shape[-1]
    activations, out = x.new_empty((tokens * top_k, width), dtype=torch.float32), torch.empty_like(x)
    sizes, tiles = (experts, top_k, hidden, width), tiling(hidden)
    _activations[triton.cdiv(width, tiles["ROWS"]), tokens * top_k](x, chosen, *gate, *up, activations, *sizes, **tiles)
    tiles = tiling(width)
    _combine[triton.cdiv(hidden, tiles["ROWS"]), tokens](activations, chosen, gates, *down, out, *sizes, **tiles)
    return out


def swiglu(x: Tensor, gate: Weight, up: Weight, down: Weight) -> Tensor | None:
    width, hidden = shape = gate.shape
    if not x.numel() == x.shape[-1] == hidden:
        return None
    matrices = matrix_of(gate, x, shape), matrix_of(up, x, shape), matrix_of(down, x, (hidden, width))
    return _run(x, None, None, *matrices, 1, width)


def routed_experts(x: Tensor, chosen: Tensor, gates: Tensor, gate_up: Weight, down: Weight) -> Tensor | None:
    (tokens, _), (experts, hidden, width) = chosen.shape, down.shape
    if tokens > MAX_TOKENS or x.shape != (tokens, hidden) or gates.shape != chosen.shape:
        return None
    x = x.contiguous()
    both, downs = matrix_of(gate_up, x, (experts, 2 * width, hidden), parts=2), matrix_of(down, x, down.shape)
    return _run(x, chosen.long().contiguous(), gates.contiguous(), both, both, downs, experts, width)
