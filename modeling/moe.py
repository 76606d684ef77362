"""DeepSeekMoE (eq. 12-16): shared experts that see every token, and routed experts that a router chooses among."""

from collections.abc import Callable, Iterator
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from mla_moe.configuration import MlaMoeConfig
from mla_moe.configuration.quantization import SCALE_SUFFIX
from mla_moe.modeling import kernels
from mla_moe.modeling.adapters import unwrap, unwrap_router
from mla_moe.modeling.kernels.experts import LowRank
from mla_moe.modeling.kernels.fp8_training import fp8_experts
from mla_moe.modeling.kernels.routing import Routing, RoutingRule, with_experts
from mla_moe.modeling.layers import MLP
from mla_moe.modeling.scaled import ScalableModule, operand, refuse_other_format, without_casting

# Each stack of experts, and the projections that lie one above the other in it.
STACKS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}


class Router(nn.Module):
    e_score_correction_bias: Tensor | None  # softmax routers have none

    def __init__(self, config: MlaMoeConfig) -> None:
        super().__init__()
        self.rule = RoutingRule(**config.routing_rule())
        self.weight = nn.Parameter(torch.empty(config.n_routed_experts, config.hidden_size))
        bias = None if self.rule.softmax else torch.zeros(config.n_routed_experts, dtype=torch.float32)
        self.register_buffer("e_score_correction_bias", bias)

    def forward(self, x: Tensor, *changes: Tensor) -> Routing:
        weight = kernels.constant(sum(changes, self.weight)) if changes else self.weight
        return kernels.route(x, weight, self.e_score_correction_bias, self.rule)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Let the bias follow moves but not casts: its steps of 0.001 are lost in 16 bits."""
        return super()._apply(without_casting(fn, [self.e_score_correction_bias]), recurse)


def released_views(name: str, stack: Tensor) -> Iterator[tuple[str, Tensor]]:
    """The files' tensors that make up a stack of weights or of scales: their names, and their views of it."""
    stem = name.removesuffix(SCALE_SUFFIX)
    for expert, matrices in enumerate(stack.detach()):
        for projection, view in zip(STACKS[stem], matrices.chunk(len(STACKS[stem])), strict=True):
            yield f"{expert}.{projection}.weight{name.removeprefix(stem)}", view


class Experts(ScalableModule):
    """The routed experts, stacked as in transformers. Files hold one tensor per expert and projection."""

    matrices: ClassVar = {stack: len(projections) for stack, projections in STACKS.items()}

    def __init__(self, config: MlaMoeConfig) -> None:
        super().__init__()
        experts, hidden, width = config.n_routed_experts, config.hidden_size, config.moe_intermediate_size
        self.gate_up_proj = nn.Parameter(torch.empty(experts, 2 * width, hidden))
        self.down_proj = nn.Parameter(torch.empty(experts, hidden, width))

    def forward(self, x: Tensor, chosen: Tensor, gates: Tensor, changes: dict[str, LowRank] | None = None) -> Tensor:
        stacks = operand(self, "gate_up_proj"), operand(self, "down_proj")
        if changes:
            factors = changes.get("gate_up_proj"), changes.get("down_proj")
            return kernels.adapted_experts(x, chosen, gates, *stacks, *factors)
        if self.training and self.fp8_products:
            return fp8_experts(x, chosen, gates, self.gate_up_proj, self.down_proj)
        return kernels.routed_experts(x, chosen, gates, *stacks)

    def released_tensors(self) -> Iterator[tuple[str, str, Tensor]]:
        """Each tensor of the released layout: its name, the stack that holds it, and its view of that stack."""
        for stack, tensor in self.state_dict().items():
            for name, view in released_views(stack, tensor):
                yield name, stack, view

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        """Take the released layout too: a resuming `Trainer` passes a file's tensors as they are, shard by shard."""
        for name, stack, view in self.released_tensors():
            if (stored := state_dict.pop(prefix + name, None)) is not None:
                refuse_other_format(prefix + name, stored, view)
                if stored.shape != view.shape:
                    raise ValueError(f"{prefix}{name} has shape {tuple(stored.shape)}, not {tuple(view.shape)}.")
                view.copy_(stored)
                state_dict[prefix + stack] = getattr(self, stack)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


class MoE(nn.Module):
    def __init__(self, config: MlaMoeConfig) -> None:
        super().__init__()
        self.experts = Experts(config)
        self.gate = Router(config)
        self.rule = self.gate.rule  # an adapter may come to wrap the router
        self.shared_experts = MLP(config.hidden_size, config.moe_intermediate_size * config.n_shared_experts)

    def route(self, tokens: Tensor, routings: list[Routing] | None, forced: Tensor | None) -> Routing:
        """If `routings` is given, the routing is appended to it. `forced` experts replace the chosen ones."""
        router, changes = unwrap_router(self.gate)
        routing = Routing(*router(tokens, *changes))
        if forced is not None:
            routing = with_experts(routing, forced.flatten(0, -2).to(routing.chosen), self.rule)
        if routings is not None:
            routings.append(routing)
        return routing

    def forward(self, x: Tensor, routings: list[Routing] | None = None, forced: Tensor | None = None) -> Tensor:
        tokens = x.flatten(0, -2)
        routing = self.route(tokens, routings, forced)
        experts, changes = unwrap(self.experts)
        routed = experts(tokens, routing.chosen, routing.gates, *([changes] if changes else []))
        return kernels.add(routed.view_as(x), self.shared_experts(x))
