"""Converts one layer, and carries the source's hidden states and the result's through it.

The layer is fitted on the result's own states, so that it learns to read past the errors of the layers before it.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from mla_moe.configuration import MlaMoeConfig
from mla_moe.hub_upload.fitting.architectures import scales_of
from mla_moe.hub_upload.fitting.attend import turns
from mla_moe.hub_upload.fitting.closed_form import ClosedForm
from mla_moe.hub_upload.fitting.descent import Example, descend
from mla_moe.hub_upload.fitting.regression import CHUNK, least_squares, mean_products
from mla_moe.hub_upload.fitting.routers import sigmoid_route, sigmoid_router
from mla_moe.hub_upload.fitting.teacher import GATE_UP, ROUTER, TeacherLayer, Weights
from mla_moe.modeling.kernels.matmul import matmul

_SAMPLED_TOKENS, _SAMPLED_SHORT_ROWS, _SAMPLED_LONG_ROWS = 2**14, 6, 3
# The first layers attend by position more than the others, so their closed form is further off.
_HARD_LAYERS = 2


@dataclass
class States:
    """The hidden states of all rows, end to end, in fp32. The rows after the first `fitted` are held out."""

    source: Tensor
    result: Tensor
    lengths: list[int]
    fitted: int

    @property
    def fitted_tokens(self) -> int:
        return sum(self.lengths[: self.fitted])

    def sample(self, tokens: Tensor) -> Tensor:
        return tokens[torch.randperm(self.fitted_tokens)[:_SAMPLED_TOKENS]]

    def token_weights(self) -> Tensor:
        """Every later part reads a state through a norm, so an error counts relative to its state."""
        return 1 / (self.source.square().mean(1) + 1e-12)

    def error(self) -> float:
        """The result's mean relative squared error on the held-out rows."""
        source, result = self.source[self.fitted_tokens :], self.result[self.fitted_tokens :]
        return float(((result - source).square().sum(1) / (source.square().sum(1) + 1e-12)).mean())

    def correction(self, features: Tensor) -> Tensor:
        """The projection of `features` that, added to the result's states, brings them closest to the source's."""
        end, roots = self.fitted_tokens, self.token_weights().sqrt()[:, None]
        x = features[:end] * roots[:end].to(features.dtype)
        missing = (self.source[:end] - self.result[:end]).mul_(roots[:end])
        return least_squares(mean_products(x, x), mean_products(x, missing), 0.1).T

    def add(self, features: Tensor, projection: Tensor) -> None:
        for states, x in zip(self.result.split(CHUNK), features.split(CHUNK), strict=True):
            states += matmul(x, projection.to(x.dtype))


def fit_layer(layer: TeacherLayer, states: States, config: MlaMoeConfig, steps: int, index: int) -> Weights:
    """The tensors that are not the source's own, in fp32."""
    weights = _fit_attention(layer, states, config, steps, effort=2 if index < _HARD_LAYERS else 1)
    for hidden in states.source.split(CHUNK):
        hidden += layer.mlp(hidden)
    if layer.is_moe:
        return weights | _fit_moe(layer, states)
    for hidden in states.result.split(CHUNK):
        hidden += layer.mlp(hidden)
    return weights


def _fit_attention(layer: TeacherLayer, states: States, config: MlaMoeConfig, steps: int, effort: int) -> Weights:
    targets = []
    for row in states.source.split(states.lengths):
        row += (out := layer.attention(row))
        targets.append(out.to(layer.dtype))
    x = torch.cat([layer.attention_input(hidden).to(layer.dtype) for hidden in states.result.split(CHUNK)])
    rows = x.split(states.lengths)
    examples = list(map(Example, rows[: states.fitted], targets, states.token_weights().split(states.lengths)))

    sample = states.sample(x).float()
    covariance = mean_products(sample, sample)
    longest = sorted(rows[: states.fitted], key=len)[-_SAMPLED_LONG_ROWS:]
    sampled_rows = [
        row.float() for row in (*longest, *(rows[i] for i in torch.randperm(states.fitted)[:_SAMPLED_SHORT_ROWS]))
    ]
    exponents = torch.arange(0, config.qk_rope_head_dim, 2, device=x.device) / config.qk_rope_head_dim
    frequencies = config.rope_parameters["rope_theta"] ** -exponents
    turn = turns(torch.arange(max(states.lengths), device=x.device), frequencies)
    start = ClosedForm(layer, sample, covariance, sampled_rows).attention(config.kv_lora_rank, frequencies)
    # An error counts once as it stays in the state, and once as the MLP reads it.
    gains = layer.weights["post_attention_layernorm.weight"].float().square()
    attention = descend(start, examples, 1 + gains / gains.mean(), covariance, turn, effort * steps, effort)

    working = attention.to(layer.dtype)
    mixed = torch.cat([working.mixed_values(row, torch.arange(len(row)), turn) for row in rows])
    states.add(mixed, attention.output)
    states.add(mixed, correction := states.correction(mixed))
    return attention._replace(output=attention.output + correction).state_dict()


def _fit_moe(layer: TeacherLayer, states: States) -> Weights:
    """llama.cpp needs a shared expert. Ours has the busiest expert's activations, and corrects the states by them."""
    source, sample = layer.config, layer.mlp_input(states.sample(states.result))
    router = sigmoid_router(source, layer.weights[ROUTER], sample)
    busiest = sigmoid_route(source, sample @ router.T)[1].flatten().bincount().argmax()
    gate, up = layer.weights[GATE_UP][busiest].to(layer.dtype).chunk(2)
    activations = []
    for hidden in states.result.split(CHUNK):
        x = layer.mlp_input(hidden)
        hidden += layer.experts(x, *sigmoid_route(source, x @ router.T)) * scales_of(source).residual
        activations.append(F.silu(matmul(x.to(gate.dtype), gate)) * matmul(x.to(up.dtype), up))
    features = torch.cat(activations)
    states.add(features, down := states.correction(features))
    shared = {"gate": gate, "up": up, "down": down}
    return {ROUTER: router} | {f"mlp.shared_experts.{name}_proj.weight": each.float() for name, each in shared.items()}
