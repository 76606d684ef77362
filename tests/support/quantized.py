"""Random weights in each quantized format."""

import torch
from gguf import GGMLQuantizationType as Kind
from gguf import quants

from mla_moe.modeling.kernels import fp8, int4
from mla_moe.modeling.kernels.ggml import LAYOUTS, GgmlWeight

FORMATS = ["fp8", "int4", *(kind.name for kind in LAYOUTS)]


def plain(weight):
    """Blocks as the `gguf` package reads them."""
    return torch.from_numpy(quants.dequantize(weight.blocks.numpy(), weight.kind))


def random_blocks(kind, *shape):
    """Its rows have a norm near 1, for which some formats' scales are subnormal."""
    layout = LAYOUTS[kind]
    blocks = torch.randint(256, (*shape[:-1], shape[-1] // layout.weights, layout.size), dtype=torch.uint8)
    weight = GgmlWeight(blocks.flatten(-2), kind)
    scales = blocks.view(torch.float16)[..., layout.scale // 2 :][..., : 1 + (layout.six_bit_scales is not None)]
    scales.copy_(torch.randn(scales.shape))
    scales /= plain(weight).norm(dim=-1).mean()
    return weight


def random_weight(name, *shape, parts=1, device="cpu"):
    if name in Kind.__members__:
        return GgmlWeight(random_blocks(Kind[name], *shape).blocks.to(device), Kind[name])
    matrix = (torch.randn(shape) * shape[-1] ** -0.5).to(device)
    weight = fp8.quantize(matrix, parts) if name == "fp8" else int4.quantize(matrix, torch.bfloat16)
    weight.scales.mul_(0.5 + torch.rand_like(weight.scales))  # so that no block can pass with another's scale
    return weight
