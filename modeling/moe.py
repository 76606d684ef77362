"""DeepSeekMoE (eq. 12-16): shared experts that see every token, and routed experts that a router chooses among."""

from collections.abc import Callable, Iterator
from typing import Any, Self

import torch
from torch import Tensor, nn

from mla_moe.configuration import MlaMoeConfig
from mla_moe.modeling import kernels
from mla_moe.modeling.adapters import unwrap
from mla_moe.modeling.kernels.experts import LowRank
from mla_moe.modeling.kernels.routing import Routing, RoutingRule
from mla_moe.modeling.layers import MLP


class Router(nn.Module):
    e_score_correction_bias: Tensor

    def __init__(self, config: MlaMoeConfig) -> None:
        super().__init__()
        self.rule = RoutingRule(
            top_k=config.num_experts_per_tok,
            groups=config.n_group,
            kept_groups=config.topk_group,
            normalize=bool(config.norm_topk_prob),
            scale=float(config.routed_scaling_factor),
        )
        self.weight = nn.Parameter(torch.empty(config.n_routed_experts, config.hidden_size))
        self.register_buffer("e_score_correction_bias", torch.zeros(config.n_routed_experts, dtype=torch.float32))

    def forward(self, x: Tensor) -> Routing:
        return kernels.route(x, self.weight, self.e_score_correction_bias, self.rule)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Let the bias follow moves but not casts: its steps of 0.001 are lost in 16 bits."""
        bias = self.e_score_correction_bias
        super()._apply(fn, recurse)
        if self.e_score_correction_bias.dtype != bias.dtype:
            self.e_score_correction_bias = bias.to(self.e_score_correction_bias.device)
        return self


class Experts(nn.Module):
    """The routed experts, stacked as in transformers. Files hold one tensor per expert and projection."""

    def __init__(self, config: MlaMoeConfig) -> None:
        super().__init__()
        experts, hidden, width = config.n_routed_experts, config.hidden_size, config.moe_intermediate_size
        self.gate_up_proj = nn.Parameter(torch.empty(experts, 2 * width, hidden))
        self.down_proj = nn.Parameter(torch.empty(experts, hidden, width))

    def forward(self, x: Tensor, chosen: Tensor, gates: Tensor, changes: dict[str, LowRank] | None = None) -> Tensor:
        if changes:
            factors = changes.get("gate_up_proj"), changes.get("down_proj")
            return kernels.adapted_experts(x, chosen, gates, self.gate_up_proj, self.down_proj, *factors)
        return kernels.routed_experts(x, chosen, gates, self.gate_up_proj, self.down_proj)

    def released_tensors(self) -> Iterator[tuple[str, str, Tensor]]:
        """Each tensor of the released layout: its name, the stack that holds it, and its view of that stack."""
        for expert, (gate_up, down) in enumerate(zip(self.gate_up_proj.detach(), self.down_proj.detach(), strict=True)):
            gate, up = gate_up.chunk(2)
            yield f"{expert}.gate_proj.weight", "gate_up_proj", gate
            yield f"{expert}.up_proj.weight", "gate_up_proj", up
            yield f"{expert}.down_proj.weight", "down_proj", down

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        """Take the released layout too: a resuming `Trainer` passes a file's tensors as they are, shard by shard."""
        for name, stack, view in self.released_tensors():
            if (stored := state_dict.pop(prefix + name, None)) is not None:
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
        self.shared_experts = MLP(config.hidden_size, config.moe_intermediate_size * config.n_shared_experts)

    def forward(self, x: Tensor, routings: list[Routing] | None = None) -> Tensor:
        """If `routings` is given, this call's routing is appended to it."""
        tokens = x.flatten(0, -2)
        routing = Routing(*self.gate(tokens))
        if routings is not None:
            routings.append(routing)
        experts, changes = unwrap(self.experts)
        routed = experts(tokens, routing.chosen, routing.gates, *([changes] if changes else []))
        return routed.view_as(x) + self.shared_experts(x)
