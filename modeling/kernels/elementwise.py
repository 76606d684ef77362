"""Sums and copies. They are ops so that a whole decoding step can be made of kernels."""

import torch
import torch.nn.functional as F
from torch import Tensor

from mla_moe.modeling.kernels.dispatch import accelerated
from mla_moe.modeling.kernels.visibility import Visibility


@accelerated
def add(left: Tensor, right: Tensor) -> Tensor:
    return left + right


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
    visibility: Visibility,
) -> Tensor:
    """Write the new tokens into their slots of a paged cache."""
    assert visibility.slots is not None
    pool[visibility.slots.gather(1, visibility.positions(visibility.slots.device)).to(pool.device)] = new
    return pool
