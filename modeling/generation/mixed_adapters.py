"""Several LoRA adapters in one model, so that each row of a batch on a paged cache can have its own.

PEFT's own mixed batches leave out the experts. So PEFT only loads each adapter: its factors are then taken out of the
wrappers, and stacked with the other adapters' in layers of ours.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from mla_moe.modeling.kernels.mixed_lora import Factors, add_mixed_lora, concatenate, mixed_experts
from mla_moe.modeling.kernels.routing import Routing
from mla_moe.modeling.kernels.weights import Weight
from mla_moe.modeling.layers import bare_weight, effective_weight, project
from mla_moe.modeling.lora.factors import plain_adapters, unwrap_experts, unwrap_router
from mla_moe.modeling.lora.rows import row_adapters
from mla_moe.modeling.moe import Experts, Router

_Pair = tuple[Tensor, Tensor]  # one adapter's share of `Factors`


class _Update(NamedTuple):
    """What one adapter does to one module."""

    pairs: dict[str, _Pair]  # by the name of the matrix
    whole: Any = None  # a router and what is added to its weight, or the adapted weight of attention's up-projection


class _Stack(nn.Module):
    a: Tensor
    b: Tensor

    def __init__(self, pairs: Sequence[_Pair | None], shape: Sequence[int], like: Tensor) -> None:
        super().__init__()
        (*experts, outputs, inputs), rank = shape, max((pair[0].shape[-2] for pair in pairs if pair), default=8)
        for side, (name, width) in enumerate({"a": inputs, "b": outputs}.items()):
            self.register_buffer(name, stacked := like.new_zeros(len(pairs), *experts, rank, width), persistent=False)
            for own, pair in zip(stacked, pairs, strict=True):
                if pair is not None:
                    own[..., : pair[side].shape[-2], :] = pair[side]

    @property
    def factors(self) -> Factors:
        return Factors(self.a, self.b)


class MixedLinear(nn.Module):
    def __init__(self, base: Any, updates: Sequence[_Update | None], dtype: torch.dtype) -> None:
        super().__init__()
        pairs, like = [each and each.pairs["weight"] for each in updates], torch.empty(0, dtype=dtype)
        self.base, self.stack = base, _Stack(pairs, (base.out_features, base.in_features), like.to(base.weight.device))
        for number, each in enumerate(updates, 1):
            self.register_buffer(f"merged_{number}", each and each.whole, persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        out = project(self.base, x)
        return add_mixed_lora(out, x.to(out.device), row_adapters(), self.stack.factors)

    def weights_by_rows(self) -> list[tuple[slice, Weight]] | None:
        """For absorbed attention, which takes the up-projection as a matrix."""
        if (base := bare_weight(self.base)) is None:
            return None
        adapters = row_adapters()
        merged = ((rows, getattr(self, f"merged_{n}", None)) for n, rows in adapters.runs(len(adapters.numbers)))
        return [(rows, base if weight is None else weight) for rows, weight in merged]


class MixedExperts(nn.Module):
    def __init__(self, base: Experts, updates: Sequence[_Update | None], dtype: torch.dtype) -> None:
        super().__init__()
        self.base, like = base, torch.empty(0, dtype=dtype, device=base.down_proj.device)
        self.stacks: Any = nn.ModuleList(
            _Stack([each and each.pairs.get(name) for each in updates], base.operand(name).shape, like)
            for name in base.matrices
        )

    def forward(self, x: Tensor, chosen: Tensor, gates: Tensor) -> Tensor:
        rows, chosen, gates = (each.to(self.base.down_proj.device) for each in (x, chosen, gates))
        (gate_up, down), factors = map(self.base.operand, self.base.matrices), (each.factors for each in self.stacks)
        return mixed_experts(rows, chosen, gates, gate_up, down, row_adapters(), *factors).to(x.device)


class MixedRouter(nn.Module):
    """A router is small, so each run of rows is routed on its own."""

    def __init__(self, base: Router, updates: Sequence[_Update | None], _: torch.dtype) -> None:
        super().__init__()
        routers, self.deltas = zip(*(each.whole if each else (base, []) for each in (None, *updates)), strict=True)
        self.routers = nn.ModuleList(routers)

    def forward(self, x: Tensor) -> Routing:
        routings = [self.routers[n](x[rows], *self.deltas[n]) for n, rows in row_adapters().runs(len(x))]
        return Routing(*(concatenate(*parts) for parts in zip(*routings, strict=True)))


def _update_in(wrapper: Any, base: nn.Module, path: str) -> _Update | None:
    """None if `wrapper` is of a kind that cannot be mixed."""
    if isinstance(base, Router):
        if copies := getattr(wrapper, "modules_to_save", None):
            wrapper = next(iter(copies.values()))
        router, deltas = unwrap_router(wrapper)
        return _Update({}, (router, deltas)) if isinstance(router, Router) else None
    if isinstance(base, Experts):
        experts, factors = unwrap_experts(wrapper)
        return _Update({name: (a, b.mT) for name, (a, b, _) in factors.items()}) if experts is base else None
    if not (names := plain_adapters(wrapper)):
        return None
    a, b, scale = wrapper.lora_A[names[0]].weight, wrapper.lora_B[names[0]].weight, wrapper.scaling[names[0]]
    return _Update({"weight": (a, b.T * scale)}, effective_weight(wrapper) if path.endswith("kv_b_proj") else None)


@torch.no_grad()
def mix_adapters(model: Any, adapters: dict[str, Callable[[Any], Any]]) -> None:
    """Give `model` these adapters, numbered from 1. From then on, it runs only on a paged cache.

    Args:
        model: A causal language model.
        adapters: By name, a function that has PEFT put one adapter on the model.
    """
    modules = dict(model.named_modules())
    updates = defaultdict[str, list[_Update | None]](lambda: [None] * len(adapters))
    for index, (name, apply) in enumerate(adapters.items()):
        apply(model)
        for path, base in modules.items():  # parents first
            if (wrapper := model.get_submodule(path)) is not base:
                updates[path][index] = _update_in(wrapper, base, path) if ".layers." in path else None
                if updates[path][index] is None:
                    raise ValueError(
                        f"{name} cannot share a batch: what it does to {path} is not plain LoRA in a layer."
                    )
                model.set_submodule(path, base)
        del model.peft_config
    for path, own in updates.items():
        base = modules[path]
        kind = MixedRouter if isinstance(base, Router) else MixedExperts if isinstance(base, Experts) else MixedLinear
        model.set_submodule(path, kind(base, own, model.base_model.norm.weight.dtype).eval())
    model.base_model.mixes_adapters = True
