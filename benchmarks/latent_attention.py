"""The GPU's latent attention, at Moonlight's 16 heads, in gigabytes of cache read per second."""

import torch
from harness import print_header, print_row
from triton.testing import do_bench_cudagraph

from mla_moe.modeling import kernels
from mla_moe.modeling.kernels.visibility import Visibility

HEADS, NOPE, ROPE, RANK, VALUE = 16, 128, 64, 512, 128


@torch.no_grad()
def gigabytes_per_second(batch: int, context: int) -> float:
    """For the whole op, with both up-projections."""
    shapes = (
        (batch, 1, HEADS, NOPE + ROPE),
        (batch, context, RANK),
        (batch, context, ROPE),
        (HEADS * (NOPE + VALUE), RANK),
    )
    query, latent, rope_key, up = (torch.randn(shape, device="cuda", dtype=torch.bfloat16) for shape in shapes)
    visibility = Visibility(1, context - 1)
    milliseconds = do_bench_cudagraph(
        lambda: kernels.latent_attention(query, latent, rope_key, up, visibility, 0.003), return_mode="median"
    )
    return (latent.nbytes + rope_key.nbytes) / milliseconds / 1e6


if __name__ == "__main__":
    print_header(["Batch", "Context", "GB/s"])
    for batch, context in ((64, 8192), (23, 11000), (1, 131072)):  # each larger than the L2 cache
        print_row([batch, f"{context:,}", f"{gigabytes_per_second(batch, context):,.0f}"])
