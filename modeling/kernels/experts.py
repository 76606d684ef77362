"""The routed experts' sum (eq. 12). Tokens are sorted by expert, so each expert runs once and none is dropped."""

import torch
import torch.nn.functional as F
from torch import Tensor

from mla_moe.modeling.kernels.dispatch import accelerated, kernels_for


@accelerated
def routed_experts(
    x: Tensor,  # [tokens, hidden]
    chosen: Tensor,  # [tokens, top_k]
    gates: Tensor,  # [tokens, top_k]
    gate_up: Tensor,  # [experts, 2 * width, hidden]
    down: Tensor,  # [experts, hidden, width]
) -> Tensor:
    experts, order = chosen.flatten().sort()
    ends = torch.searchsorted(experts, torch.arange(len(down), device=x.device), right=True, out_int32=True)
    rows = order // chosen.shape[1]
    gate, up = _grouped_linear(x[rows], gate_up, ends).chunk(2, -1)
    outputs = _grouped_linear(F.silu(gate) * up, down, ends)
    outputs = outputs[order.argsort()].view(*chosen.shape, x.shape[-1])
    return (outputs * gates[..., None]).sum(1).to(x.dtype)


def runs_without_waiting(tokens: int, down: Tensor) -> bool:
    """Whether the op on a GPU leaves the sizes of the groups there."""
    kernels = kernels_for(down)
    return (kernels is not None and tokens <= kernels.experts.MAX_TOKENS) or _has_grouped_product(down)


def _has_grouped_product(weights: Tensor) -> bool:
    aligned = weights.shape[1] % 8 == 0 and weights.shape[2] % 8 == 0
    if not (weights.is_cuda and weights.dtype == torch.bfloat16 and aligned):
        return False
    return torch.cuda.get_device_capability(weights.device)[0] in (9, 10)


def _grouped_linear(x: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    """Apply `weights[e]` to the rows of `x` from `ends[e - 1]` to `ends[e]`."""
    if x.dtype == weights.dtype and _has_grouped_product(weights):
        return F.grouped_mm(x, weights.mT, offs=ends)
    groups = x.tensor_split(ends[:-1].tolist())
    return torch.cat([F.linear(group, weight) for group, weight in zip(groups, weights.unbind(), strict=True)])
