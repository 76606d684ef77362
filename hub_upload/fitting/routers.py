"""A softmax router as a sigmoid router that chooses the same experts.

Far below zero, a sigmoid is an exponential. So one vector is subtracted from all of a router's rows, which moves a
token's logits down together and keeps their order.
"""

import math

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from mla_moe.hub_upload.fitting.regression import least_squares

# Lower, the gates would be closer to the source's, but the scores too small beside the bias's steps of 0.001.
_LEVEL = -2.0
_SHARPENINGS = torch.linspace(1, 1.25, 11).tolist()


def normalizes_gates(source: PreTrainedConfig) -> bool:
    return bool(getattr(source, "norm_topk_prob", True))


def gate_scale(source: PreTrainedConfig) -> float:
    """What `routed_scaling_factor` must make up for."""
    return 1.0 if normalizes_gates(source) else math.exp(-_LEVEL)


def sigmoid_route(source: PreTrainedConfig, logits: Tensor) -> tuple[Tensor, Tensor]:
    """The gates and the chosen experts."""
    gates, chosen = logits.sigmoid().topk(source.num_experts_per_tok)
    return gates / gates.sum(-1, keepdim=True) if normalizes_gates(source) else gates * gate_scale(source), chosen


def softmax_route(source: PreTrainedConfig, logits: Tensor) -> tuple[Tensor, Tensor]:
    gates, chosen = logits.softmax(-1).topk(source.num_experts_per_tok)
    return gates / gates.sum(-1, keepdim=True) if normalizes_gates(source) else gates, chosen


def sigmoid_router(source: PreTrainedConfig, weight: Tensor, x: Tensor) -> Tensor:
    """The weight, in fp32, from a sample of the router's inputs."""
    logits = x @ weight.float().T
    # Gates that are not normalized also need softmax's denominator.
    level = logits.amax(1) if normalizes_gates(source) else logits.logsumexp(1)
    shift = least_squares(x.T @ x, x.T @ (level - _LEVEL), 1e-5)
    wanted, shifted = softmax_route(source, logits)[0], logits - (x @ shift)[:, None]
    # A sigmoid flattens the largest gates a little, which steeper logits undo.
    factor = min(_SHARPENINGS, key=lambda each: float(wanted.dist(sigmoid_route(source, shifted * each)[0])))
    return (weight.float() - shift) * factor
