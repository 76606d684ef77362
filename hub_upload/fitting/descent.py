"""Trains one layer's latent attention towards given outputs.

The attention sink and the mean key make a few directions far steeper than the rest, which slows Adam down. So the
inputs are partly whitened, and each block of 64 rows, which is about a head, takes a Muon step of its own.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from mla_moe.hub_upload.fitting.latent import LatentAttention
from mla_moe.modeling.kernels.matmul import matmul

# Each matrix's step, as a share of its typical entry.
_RATES = {
    **{"plain_query": 2e-3, "rotary_query": 4e-3, "rotary_key": 4e-3, "latent": 1e-3},
    **{"key_up": 2e-3, "value_up": 1e-3, "output": 1e-3},
}
_READING_INPUT = ("plain_query", "rotary_query", "rotary_key", "latent")
_MOMENTUM, _WARM_UP, _BLOCK = 0.8, 4, 64
_WHOLE_ROW, _QUERIES = 512, 256  # a longer row has only that many queries in a step


class Example(NamedTuple):
    """One row."""

    x: Tensor
    target: Tensor
    weight: Tensor  # of each token's squared error


def _orthogonalized(update: Tensor) -> Tensor:
    """Muon's Newton-Schulz iteration on each block of rows. The result's entries are about 1."""
    blocks = F.pad(update, (0, 0, 0, -len(update) % _BLOCK)).unflatten(0, (-1, _BLOCK))
    blocks = blocks / blocks.norm(dim=(1, 2), keepdim=True).clamp(min=1e-20)
    for _ in range(5):
        gram = blocks @ blocks.mT
        blocks = blocks.baddbmm(gram.baddbmm(gram, gram, beta=-4.775, alpha=2.0315), blocks, beta=3.4445)
    return blocks.flatten(0, 1)[: len(update)] * max(update.shape[1], _BLOCK) ** 0.5


def _positions(length: int) -> Tensor:
    if length <= _WHOLE_ROW:
        return torch.arange(length)
    end = int(torch.randint(_WHOLE_ROW, length + 1, ()))
    return (end - 1 - torch.randperm(end // 2)[:_QUERIES]).sort().values


def descend(
    start: LatentAttention,
    examples: Sequence[Example],
    channel_weights: Tensor,
    covariance: Tensor,
    turn: Tensor,
    steps: int,
    pace: float,
) -> LatentAttention:
    """One row in each step, computed in the dtype of the examples. `covariance` is that of their inputs.

    `pace` multiplies the learning rates.
    """
    variances, vectors = torch.linalg.eigh(covariance)
    deviations = (variances.clamp(min=0) / variances.mean() + 0.5).sqrt()
    whitening, dtype = (vectors / deviations).T.contiguous(), examples[0].x.dtype
    inputs = [matmul(example.x, whitening.to(dtype)) for example in examples]
    masters = {name: getattr(start, name).clone() for name in _RATES}
    masters |= {name: masters[name] @ (vectors * deviations) for name in _READING_INPUT}
    working = start._replace(**masters).to(dtype)
    leaves = [getattr(working, name).requires_grad_() for name in _RATES]
    momenta = [torch.zeros_like(leaf) for leaf in leaves]
    # The first row may be the latent's constant.
    rates = [pace * rate * float(masters[name][1:].square().mean().sqrt()) for name, rate in _RATES.items()]

    visits = torch.tensor([row for row, x in enumerate(inputs) for _ in range(max(1, len(x) // _WHOLE_ROW))])
    order = torch.cat([visits[torch.randperm(len(visits))] for _ in range(steps // len(visits) + 1)])
    for step, row in enumerate(order[:steps].tolist()):
        (_, target, weight), positions = examples[row], _positions(len(inputs[row]))
        with torch.enable_grad():
            out = matmul(working.mixed_values(inputs[row], positions, turn), working.output)
            loss = ((out - target[positions]).float().square() @ channel_weights * weight[positions]).mean()
        schedule = min((step + 1) / _WARM_UP, 1 - step / steps)
        grads = torch.autograd.grad(loss, leaves)
        for master, leaf, grad, momentum, rate in zip(masters.values(), leaves, grads, momenta, rates, strict=True):
            master.sub_(_orthogonalized(momentum.lerp_(grad, 1 - _MOMENTUM)), alpha=rate * schedule)
            leaf.detach().copy_(master)
    return start._replace(**masters | {name: masters[name] @ whitening for name in _READING_INPUT})
