"""Sums and copies. They are ops so that a whole decoding step can be made of kernels."""

import torch
import torch.nn.functional as F
from torch import Tensor

from mla_moe.modeling.kernels.backends import accelerated
from mla_moe.modeling.kernels.metadata import AttentionMetadata


@accelerated
def add(left: Tensor, right: Tensor) -> Tensor:
    return left + right


@accelerated
def scale(x: Tensor, factor: Tensor | float) -> Tensor:
    """`x` is [batch, tokens, width]. A `factor` for each token is [batch or 1, tokens, 1]."""
    return (x * factor).to(x.dtype)


@accelerated
def gated(gate: Tensor, up: Tensor) -> Tensor:
    return F.silu(gate) * up


@accelerated
def constant(made: Tensor) -> Tensor:
    """Marks a tensor as made from weights alone, so that a replay may read it without making it again."""
    return made


@accelerated
def join(left: Tensor, right: Tensor) -> Tensor:
    return torch.cat([left, right], -1)


@accelerated
def store(
    pool: Tensor,  # [slots, width]
    new: Tensor,  # [batch, queries, width]
    metadata: AttentionMetadata,
) -> Tensor:
    """Write the new tokens into their slots of a paged cache."""
    assert metadata.slots is not None
    pool[metadata.slots.gather(1, metadata.positions(metadata.slots.device)).to(pool.device)] = new
    return pool
