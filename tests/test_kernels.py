"""Each kernel against its op's reference, which runs in fp32 on the same values."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from mla_moe.modeling import kernels
from mla_moe.modeling.kernels.routing import RoutingRule
from mla_moe.modeling.kernels.visibility import Visibility

widths, few = st.integers(1, 90), st.integers(1, 6)
# One rounding of the result. The GPU's attention also rounds the absorbed query, the weights and the attended latent.
ROUNDING = {torch.float32: 1e-5, torch.float16: 2**-11, torch.bfloat16: 2**-8}
GPU = "cuda" if torch.cuda.is_available() else "cpu"
# Without a GPU, Triton's interpreter runs the kernels. Its products are wrong on bf16.
GPU_HALF = torch.bfloat16 if GPU == "cuda" else torch.float16
SETUPS = {
    "cpu fp32, 1 thread": ("cpu", "cpu", torch.float32, 1),
    "cpu fp32, 3 threads": ("cpu", "cpu", torch.float32, 3),
    "cpu bf16, 3 threads": ("cpu", "cpu", torch.bfloat16, 3),
    "triton fp32": ("cuda", GPU, torch.float32, 1),
    "triton half": ("cuda", GPU, GPU_HALF, 1),
}


class Setup:
    def __init__(self, package, device, dtype):
        self.package, self.device, self.dtype = package, device, dtype
        self.kernels = pytest.importorskip(f"mla_moe.modeling.kernels.{package}")

    def values(self, *shape, scale=1.0):
        return (torch.randn(shape) * scale).to(self.device, self.dtype)

    def weights(self, *shape):
        return self.values(*shape, scale=shape[-1] ** -0.5)

    def tokens(self, count):
        """The GPU's dense products take a single token."""
        return count if self.package == "cpu" else 1

    def check(self, name, *args, rounding=None, atol=2e-5):
        args = [arg.to(self.device) if torch.is_tensor(arg) else arg for arg in args]
        result = getattr(self.kernels, name)(*args)
        assert result is not None
        widened = [arg.float() if torch.is_tensor(arg) and arg.is_floating_point() else arg for arg in args]
        with kernels.use_backend("torch"):
            expected = getattr(kernels, name)(*widened)
        assert_close(result, expected, check_dtype=False, atol=atol, rtol=rounding or ROUNDING[self.dtype])


@pytest.fixture(scope="module", params=SETUPS)
def on(request):
    *setup, threads = SETUPS[request.param]
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    yield Setup(*setup)
    torch.set_num_threads(before)


@given(few, widths | st.just(2500), widths, st.booleans())
def test_linear(on, tokens, inputs, outputs, biased):
    bias = on.values(outputs) if biased else None
    on.check("linear", on.values(on.tokens(2), on.tokens(tokens), inputs), on.weights(outputs, inputs), bias)


@given(few, widths)
def test_rms_norm(on, tokens, width):
    on.check("rms_norm", on.values(tokens, width + 1)[:, 1:], on.values(width), 1e-3)


@given(few, few, st.integers(0, 9), few, st.booleans(), st.booleans())
def test_rotate(on, tokens, heads, nope, pairs, per_row, interleaved):
    query, key = on.values(2, tokens, heads, nope + 2 * pairs), on.values(2, tokens, 2 * pairs)
    on.check("rotate", query, key, torch.randn(1 + per_row, tokens, 2 * pairs), interleaved)


@given(few, widths, widths)
def test_swiglu(on, tokens, hidden, width):
    gate, up, down = on.weights(width, hidden), on.weights(width, hidden), on.weights(hidden, width)
    on.check("swiglu", on.values(on.tokens(tokens), hidden), gate, up, down)


@given(st.integers(0, 8), widths, widths, st.integers(3, 9), st.integers(1, 3))
def test_routed_experts(on, tokens, hidden, width, experts, top_k):
    gates, chosen = torch.rand(tokens, experts).topk(top_k)
    stacks = on.weights(experts, 2 * width, hidden), on.weights(experts, hidden, width)
    on.check("routed_experts", on.values(tokens, hidden), chosen, gates, *stacks)


@given(few, st.integers(8, 90), few, few, st.booleans(), st.booleans(), st.data())
def test_route(on, tokens, hidden, groups, group_size, normalize, wide_weight, data):
    kept = data.draw(st.integers(1, groups))
    rule = RoutingRule(data.draw(st.integers(1, kept * group_size)), groups, kept, normalize, 2.5)
    weight = on.weights(groups * group_size, hidden)
    bias = torch.randn(groups * group_size) - 1  # negative biased scores tell a dropped group's -inf from a 0
    x = on.values(tokens, hidden)
    on.check("route", x, weight.float() if wide_weight else weight, bias, rule, rounding=ROUNDING[torch.float32])


@given(st.integers(1, 3), few, st.integers(0, 400), few, st.integers(0, 20), few, widths, widths, st.booleans())
def test_latent_attention(on, batch, queries, past, heads, nope, pairs, rank, value_width, padded):
    keys, rope = past + queries, 2 * pairs
    real = (torch.arange(keys) >= torch.randint(keys + 1, (batch, 1))).to(on.device) if padded else None
    latent, rope_key = (on.values(batch, keys + 3, width)[:, :keys] for width in (rank, rope))
    query, up = on.values(batch, queries, heads, nope + rope), on.weights(heads * (nope + value_width), rank)
    atol = 2e-5 + (8 * ROUNDING[on.dtype] if on.package == "cuda" and on.dtype != torch.float32 else 0)
    on.check("latent_attention", query, latent, rope_key, up, Visibility(queries, past, real), 0.3, atol=atol)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's NumPy, on overflow
def test_extreme_values_stay_meaningful(on):
    ones = torch.ones(4, 1, dtype=on.dtype, device=on.device)
    one = ones[:1]
    for value in (-200, 200, torch.nan):
        x = one * value
        assert_close(on.kernels.swiglu(x, one, one, one), F.silu(x) * x, equal_nan=True)
        chosen = on.kernels.route(x, ones, ones[:, 0].float(), RoutingRule(2, 2, 1, True, 1.0)).chosen
        assert set(chosen.flatten().tolist()) <= {0, 1, 2, 3}


def test_a_kernel_declines_misshapen_input(on):
    x, weight = on.values(1, 8), on.weights(4, 9)
    assert on.kernels.linear(x, weight, None) is None
    assert on.kernels.rms_norm(x, weight[0], 1e-3) is None
    assert on.kernels.swiglu(x, weight, weight, weight) is None
    assert on.kernels.route(x, weight, weight[:, 0].float(), RoutingRule(1, 1, 1, True, 1.0)) is None


def test_an_expert_that_does_not_exist_is_an_error():
    with torch.no_grad(), pytest.raises(IndexError, match="expert"):
        stacks = torch.ones(3, 8, 8), torch.ones(3, 8, 4)
        kernels.routed_experts(torch.ones(1, 8), torch.tensor([[3]]), torch.ones(1, 1), *stacks)
