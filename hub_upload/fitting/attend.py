"""Causal attention for chosen queries of one row, written for the fit.

A long row then costs only as much as the queries that are sampled from it. On a CPU, these blocks of plain matmuls also
take a third of the time of `scaled_dot_product_attention`.
"""

import torch
from torch import Tensor

from mla_moe.modeling.kernels.matmul import CPU_HAS_BF16

_BLOCK = 128


def best_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def fast_dtype(device: torch.device) -> torch.dtype:
    has_bf16 = CPU_HAS_BF16 if device.type == "cpu" else torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.bfloat16 if has_bf16 else torch.float32


def as_pairs(x: Tensor) -> Tensor:
    """Adjacent channels as complex numbers."""
    return torch.view_as_complex(x.float().unflatten(-1, (-1, 2)).contiguous())


def as_channels(pairs: Tensor) -> Tensor:
    return torch.view_as_real(pairs.resolve_conj()).flatten(-2)


def turns(positions: Tensor, frequencies: Tensor) -> Tensor:  # [positions, frequencies], complex
    angles = positions[:, None] * frequencies
    return torch.complex(angles.cos(), angles.sin())


def rotated(x: Tensor, turn: Tensor) -> Tensor:
    """RoPE on [tokens, heads, width], in fp32."""
    return as_channels(as_pairs(x) * turn[:, None])


def attention_weights(query: Tensor, key: Tensor, positions: Tensor) -> Tensor:
    """[heads, queries, keys], from scaled queries at ascending `positions`, and keys from position 0 on."""
    scores, first = query @ key.mT, int(positions[0])
    is_later = torch.arange(first, key.shape[1], device=key.device) > positions.to(key.device)[:, None]
    with torch.no_grad():  # a weight of zero has no gradient anyway
        scores[..., first:].masked_fill_(is_later, -torch.inf)
    return scores.softmax(-1)


def attend(query: Tensor, key: Tensor, value: Tensor, positions: Tensor) -> Tensor:
    """Takes [tokens, heads, width], with `positions` on the CPU, and gives [queries, heads * value width]."""
    query, key, value = (x.transpose(0, 1).contiguous() for x in (query, key, value))
    outs = []
    for queries, block in zip(query.split(_BLOCK, 1), positions.split(_BLOCK), strict=True):
        end = int(block[-1]) + 1
        outs.append((attention_weights(queries, key[:, :end], block) @ value[:, :end]).transpose(0, 1))
    return torch.cat(outs).flatten(1)
