"""Each kernel against its op's reference, which runs in fp32 on the same values."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from mla_moe.modeling import kernels
from mla_moe.modeling.kernels import cpu
from mla_moe.modeling.kernels.routing import RoutingRule
from mla_moe.modeling.kernels.visibility import Visibility

pytestmark = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
widths, few = st.integers(1, 90), st.integers(1, 6)
TOLERANCE = {torch.float32: {"atol": 2e-5, "rtol": 1e-5}, torch.bfloat16: {"atol": 2e-5, "rtol": 2**-8}}


@pytest.fixture(scope="module", params=[1, 3], autouse=True)
def threads(request):
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(before)


def values(dtype, *shape, scale=1.0):
    return (torch.randn(shape) * scale).to(dtype)


def weights(dtype, *shape):
    return values(dtype, *shape, scale=shape[-1] ** -0.5)


def check(name, dtype, *args):
    result = getattr(cpu, name)(*args)
    assert result is not None
    widened = [arg.float() if torch.is_tensor(arg) and arg.is_floating_point() else arg for arg in args]
    with kernels.use_backend("torch"):
        assert_close(result, getattr(kernels, name)(*widened), check_dtype=False, **TOLERANCE[dtype])


@given(few, widths, widths, st.booleans())
def test_linear(dtype, tokens, inputs, outputs, biased):
    bias = values(dtype, outputs) if biased else None
    check("linear", dtype, values(dtype, 2, tokens, inputs), weights(dtype, outputs, inputs), bias)


@given(few, widths)
def test_rms_norm(dtype, tokens, width):
    check("rms_norm", dtype, values(dtype, tokens, width + 1)[:, 1:], values(dtype, width), 1e-3)


@given(few, few, st.integers(0, 9), few, st.booleans(), st.booleans())
def test_rotate(dtype, tokens, heads, nope, pairs, per_row, interleaved):
    query, key = values(dtype, 2, tokens, heads, nope + 2 * pairs), values(dtype, 2, tokens, 2 * pairs)
    check("rotate", dtype, query, key, torch.randn(1 + per_row, tokens, 2 * pairs), interleaved)


@given(few, widths, widths)
def test_swiglu(dtype, tokens, hidden, width):
    gate, up, down = weights(dtype, width, hidden), weights(dtype, width, hidden), weights(dtype, hidden, width)
    check("swiglu", dtype, values(dtype, tokens, hidden), gate, up, down)


@given(st.integers(0, 9), widths, widths, st.integers(3, 9), st.integers(1, 3))
def test_routed_experts(dtype, tokens, hidden, width, experts, top_k):
    gates, chosen = torch.rand(tokens, experts).topk(top_k)
    stacks = weights(dtype, experts, 2 * width, hidden), weights(dtype, experts, hidden, width)
    check("routed_experts", dtype, values(dtype, tokens, hidden), chosen, gates, *stacks)


@given(few, st.integers(8, 90), few, few, st.booleans(), st.booleans(), st.data())
def test_route(dtype, tokens, hidden, groups, group_size, normalize, wide_weight, data):
    kept = data.draw(st.integers(1, groups))
    rule = RoutingRule(data.draw(st.integers(1, kept * group_size)), groups, kept, normalize, 2.5)
    weight = weights(torch.float32 if wide_weight else dtype, groups * group_size, hidden)
    # Negative biased scores tell a dropped group's -inf from a 0.
    check("route", torch.float32, values(dtype, tokens, hidden), weight, torch.randn(groups * group_size) - 1, rule)


@given(st.integers(1, 3), few, st.integers(0, 400), few, st.integers(0, 20), few, widths, widths, st.booleans())
def test_latent_attention(dtype, batch, queries, past, heads, nope, pairs, rank, value_width, padded):
    keys, rope = past + queries, 2 * pairs
    real = torch.arange(keys) >= torch.randint(keys + 1, (batch, 1)) if padded else None
    latent, rope_key = (values(dtype, batch, keys + 3, width)[:, :keys] for width in (rank, rope))
    query, up = values(dtype, batch, queries, heads, nope + rope), weights(dtype, heads * (nope + value_width), rank)
    check("latent_attention", dtype, query, latent, rope_key, up, Visibility(queries, past, real), 0.3)


def test_extreme_values_stay_meaningful(dtype):
    x = torch.tensor([[-200.0], [200.0], [torch.nan]], dtype=dtype)
    one = torch.ones(1, 1, dtype=dtype)
    assert_close(cpu.swiglu(x, one, one, one), F.silu(x) * x, equal_nan=True)
    chosen = cpu.route(x, torch.ones(4, 1, dtype=dtype), torch.zeros(4), RoutingRule(2, 2, 1, True, 1.0)).chosen
    assert set(chosen.flatten().tolist()) <= {0, 1, 2, 3}


def test_misshapen_input_is_an_error_and_never_reaches_memory(dtype):
    x, stacks = values(dtype, 1, 8), (weights(dtype, 3, 8, 8), weights(dtype, 3, 8, 4))
    with torch.no_grad():
        with pytest.raises(RuntimeError):
            kernels.linear(x, weights(dtype, 4, 9), None)
        with pytest.raises(IndexError, match="expert"):
            kernels.routed_experts(x, torch.tensor([[3]]), torch.ones(1, 1), *stacks)
