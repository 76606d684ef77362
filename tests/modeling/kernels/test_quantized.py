"""The kernels that dequantize as they read, on every format, against the references on the plain weights."""

import gpus
import pytest
import torch
from quantized import FORMATS, random_weight
from torch.testing import assert_close

from mla_moe.modeling import kernels
from mla_moe.modeling.kernels import backends, cpu
from mla_moe.modeling.kernels.experts import LowRank
from mla_moe.modeling.kernels.metadata import AttentionMetadata

every_format = pytest.mark.parametrize("name", FORMATS)


def sides(name):
    """Where the format allows, neither is a whole number of tiles or of FP8 blocks."""
    return {"fp8": (150, 140), "int4": (160, 96)}.get(name, (256, 256))


def reference(op, *args):
    with kernels.use_backend("torch"):
        return op(*(each.dequantize(args[0].dtype) if hasattr(each, "tensors") else each for each in args))


def routed(name, tokens, hidden, width, device="cpu"):
    gates, chosen = torch.rand(tokens, 3, device=device).topk(2)
    gate_up = random_weight(name, 3, 2 * width, hidden, parts=2, device=device)
    down = random_weight(name, 3, hidden, width, device=device)
    return torch.randn(tokens, hidden, device=device), chosen, gates, gate_up, down


@pytest.mark.parametrize("name", ["fp8", "int4"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_dequantizing_is_exact(name, dtype):
    weight = random_weight(name, 3, 2 * 139, sides(name)[0], parts=2)
    weight.scales[1, 1, 1] = torch.inf
    weight.tensors[0].view(torch.uint8)[2, 5, :2] = torch.tensor([0x7F, 0xFF])  # FP8's two NaNs
    with kernels.use_backend("torch"):
        expected = weight.dequantize(dtype)
    result, is_finite = cpu.dequantize(weight, dtype), expected.isfinite()
    assert torch.equal(result.isfinite(), is_finite) and torch.equal(result[is_finite], expected[is_finite])


@pytest.mark.parametrize("name", ["fp8", "int4", "Q4_K"])
def test_training_gives_the_results_of_the_plain_weights(name):
    x, chosen, gates, *stacks = routed(name, 70, *sides(name))
    changes = [LowRank(torch.randn(3, 5, i) / 16, torch.randn(3, o, 5) / 2) for _, o, i in (s.shape for s in stacks)]
    leaves = [each.requires_grad_() for each in (x, gates, *changes[0][:2], *changes[1][:2])]
    args, probe = (x, chosen, gates, *stacks, *changes), torch.randn_like(x)
    outs = kernels.adapted_experts(*args), reference(kernels.adapted_experts, *args)
    assert_close(*((out, *torch.autograd.grad(out, leaves, probe)) for out in outs), atol=1e-4, rtol=1e-4)


def test_int4_on_the_cpu():
    for tokens in (1, 2, 7, 16):
        experts = routed("int4", tokens, *sides("int4"))
        assert_close(cpu.routed_experts(*experts), reference(kernels.routed_experts, *experts), atol=2e-5, rtol=1e-5)
    x, weight = experts[0], experts[3].expert(1)
    assert_close(cpu.linear(x, weight, None), reference(kernels.linear, x, weight, None))
    args = torch.randn(1, 2, 3, 14), torch.randn(1, 9, 160), torch.randn(1, 9, 4), weight, AttentionMetadata(2, 7), 0.3
    assert_close(cpu.latent_attention(*args), reference(kernels.latent_attention, *args), atol=2e-5, rtol=1e-5)


@every_format
def test_triton_projection(name):
    cuda = pytest.importorskip("mla_moe.modeling.kernels.cuda")
    inputs = 3 * sides(name)[0]
    args = torch.randn(1, inputs, device=gpus.DEVICE), random_weight(name, 3, inputs, device=gpus.DEVICE), None
    assert_close(cuda.linear(*args), reference(kernels.linear, *args))


@pytest.mark.parametrize("name", ["fp8", "int4", "Q5_0"])
def test_triton_experts(name):
    cuda = pytest.importorskip("mla_moe.modeling.kernels.cuda")
    args = routed(name, 2, 32, 32, gpus.DEVICE)
    assert_close(cuda.routed_experts(*args), reference(kernels.routed_experts, *args))
    mlp = args[0][:1], *(args[4].expert(index) for index in range(3))
    assert_close(cuda.swiglu(*mlp), reference(kernels.swiglu, *mlp))


@pytest.mark.parametrize("backend", ["auto", "cuda"])
@torch.no_grad()
def test_triton_takes_quantized_weights_where_that_feature_is_on(backend):
    with gpus.backend(backend), gpus.watching("routed_experts") as taken:
        kernels.routed_experts(*routed("int4", 1, 32, 32, gpus.DEVICE))
    assert taken == [True] * (backend == "cuda" or backends.ON_BY_DEFAULT["quantized decoding"])
