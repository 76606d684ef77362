"""Each kernel against its op's reference, which runs in fp32 on the same values."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from mla_moe.modeling import kernels
from mla_moe.modeling.kernels.experts import LowRank
from mla_moe.modeling.kernels.fp8 import FP8, BlockScaled, quantize
from mla_moe.modeling.kernels.indexer import Selection
from mla_moe.modeling.kernels.metadata import AttentionMetadata
from mla_moe.modeling.kernels.routing import RoutingRule

widths, few = st.integers(1, 90), st.integers(1, 6)
# One rounding of the result. Between two products, 16-bit kernels round the operands, as the references do.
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

    def between_products(self, count):
        """The error allowed for `count` roundings of operands near 1."""
        return 2e-5 + (0 if self.dtype == torch.float32 else count * ROUNDING[self.dtype])

    def for_activation(self):
        return self.between_products(2 if self.package == "cpu" else 0)

    def check(self, name, *args, rounding=None, atol=2e-5):
        args = [arg.to(self.device) if torch.is_tensor(arg) else arg for arg in args]
        result = getattr(self.kernels, name)(*args)
        assert result is not None
        widened = [arg.float() if torch.is_tensor(arg) and arg.is_floating_point() else arg for arg in args]
        with kernels.use_backend("torch"):
            expected = getattr(kernels, name)(*widened)
        assert_close(result, expected, check_dtype=False, atol=atol, rtol=rounding or ROUNDING[self.dtype])


def set_up(name):
    *setup, threads = SETUPS[name]
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    yield Setup(*setup)
    torch.set_num_threads(before)


@pytest.fixture(scope="module", params=SETUPS)
def on(request):
    yield from set_up(request.param)


@pytest.fixture(scope="module", params=[name for name in SETUPS if name.startswith("cpu")])
def cpu(request):
    yield from set_up(request.param)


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


@given(few, widths, st.sampled_from([0, 1, 2]))
def test_scale(cpu, tokens, width, rows):
    cpu.check("scale", cpu.values(2, tokens, width), torch.randn(rows, tokens, 3)[..., 2:] if rows else 0.3)


@given(few, widths)
def test_layer_norm(cpu, tokens, width):
    cpu.check("layer_norm", cpu.values(tokens, width + 1)[:, 1:], cpu.values(width), cpu.values(width), 1e-3)


@given(few, few, st.integers(0, 9), few, st.booleans(), st.booleans())
def test_rotate_leading(cpu, tokens, heads, rest, pairs, per_row, interleaved):
    x = cpu.values(2, tokens, heads, 2 * pairs + rest)
    cpu.check("rotate_leading", x, torch.randn(1 + per_row, tokens, 2 * pairs), interleaved)


@pytest.mark.parametrize(
    ("queries", "keys", "heads", "width", "count"), [(1, 1, 1, 1, 3), (70, 75, 35, 9, 7), (2, 4200, 3, 40, 2100)]
)
@pytest.mark.parametrize("paged", [False, True])
def test_top_keys(cpu, queries, keys, heads, width, count, paged):
    """Small integers make every score exact, and many of them tie."""
    shapes = (2, queries, heads, width), (2, keys, width), (2, queries, heads)
    query, key, weights = (torch.randint(-3, 4, shape).to(cpu.dtype) for shape in shapes)
    key[0, 0, 0] = torch.nan
    metadata = AttentionMetadata(queries, keys - queries, torch.rand(2, keys) < 0.8)
    if paged:
        past, slots = torch.tensor([keys - queries, (keys - queries) // 3]), torch.randperm(2 * keys).view(2, keys)
        key, metadata = key.flatten(0, 1), AttentionMetadata(queries, past, slots=slots)
    cpu.check("top_keys", query, key, weights, metadata, count, rounding=1e-9)


@pytest.mark.parametrize("queries", [1, 70])
def test_sparse_latent_attention(cpu, queries):
    selection = Selection(torch.randint(90, (2, queries, 70)), torch.randint(70, (2, queries)))
    operands = cpu.values(2, queries, 3, 11), cpu.values(90, 19), cpu.values(90, 4), cpu.weights(3 * 16, 19)
    cpu.check("sparse_latent_attention", *operands, selection, 0.3, atol=cpu.between_products(8))


@given(few, widths, widths)
def test_swiglu(on, tokens, hidden, width):
    gate, up, down = on.weights(width, hidden), on.weights(width, hidden), on.weights(hidden, width)
    on.check("swiglu", on.values(on.tokens(tokens), hidden), gate, up, down, atol=on.for_activation())


@given(st.integers(0, 8), widths, widths, st.integers(3, 9), st.integers(1, 3))
def test_routed_experts(on, tokens, hidden, width, experts, top_k):
    if (on.package, on.device) == ("cuda", "cpu"):
        tokens = min(tokens, 2)  # the interpreter takes each token's programs one by one
    gates, chosen = torch.rand(tokens, experts).topk(top_k)
    stacks = on.weights(experts, 2 * width, hidden), on.weights(experts, hidden, width)
    on.check("routed_experts", on.values(tokens, hidden), chosen, gates, *stacks, atol=on.for_activation())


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
    metadata = AttentionMetadata(queries, past, real)
    on.check("latent_attention", query, latent, rope_key, up, metadata, 0.3, atol=on.between_products(8))


@given(few, st.integers(1, 9), st.integers(1, 40), st.integers(1, 3), st.booleans())
def test_softmax_routing(cpu, tokens, groups, group_size, group_top, biased):
    experts = groups * group_size
    rule = RoutingRule(min(3, group_size), groups, groups // 2 + 1, False, 16.0, True, group_top)
    bias = torch.randn(experts) / experts if biased else None
    cpu.check("route", cpu.values(tokens, 24), cpu.weights(experts, 24), bias, rule, rounding=ROUNDING[torch.float32])


@given(st.integers(1, 300), widths, st.integers(1, 300))
def test_many_tokens(cpu, tokens, hidden, width):
    x, (gates, chosen) = cpu.values(tokens, hidden), torch.rand(tokens, 3).topk(2)
    cpu.check("linear", x, cpu.weights(width, hidden), None)
    stacks = cpu.weights(3, 2 * width, hidden), cpu.weights(3, hidden, width)
    cpu.check("routed_experts", x, chosen, gates, *stacks, atol=cpu.between_products(8))


@given(few, st.integers(1, 300), st.integers(1, 300))
def test_fp8_weights(cpu, tokens, hidden, width):
    def scaled(*shape, parts=1):
        values, scales = quantize(cpu.weights(*shape), parts).tensors
        return BlockScaled(values, scales * (0.25 + torch.rand_like(scales)), parts)

    x, (gates, chosen), atol = cpu.values(tokens, hidden), torch.rand(tokens, 3).topk(2), cpu.for_activation()
    cpu.check("linear", x, scaled(width, hidden), None)
    cpu.check("swiglu", x, scaled(width, hidden), scaled(width, hidden), scaled(hidden, width), atol=atol)
    stacks = scaled(3, 2 * width, hidden, parts=2), scaled(3, hidden, width)
    cpu.check("routed_experts", x, chosen, gates, *stacks, atol=atol)
    cached = cpu.values(1, 9, hidden), cpu.values(1, 9, 4)
    query, up = cpu.values(1, tokens, 2, 74), scaled(2 * (70 + width), hidden)
    cpu.check(
        "latent_attention", query, *cached, up, AttentionMetadata(tokens, 9 - tokens), 0.1, atol=cpu.between_products(8)
    )


@given(st.integers(1, 40), widths, widths, st.integers(1, 20), st.booleans())
def test_experts_with_lora_factors(cpu, tokens, hidden, width, rank, both):
    def change(outputs, inputs):
        return LowRank(cpu.weights(3, rank, inputs).float(), cpu.weights(3, outputs, rank).float() / 2)

    gates, chosen = torch.rand(tokens, 3).topk(2)
    stacks = cpu.weights(3, 2 * width, hidden), cpu.weights(3, hidden, width)
    changes = change(2 * width, hidden) if both else None, change(hidden, width)
    cpu.check(
        "adapted_experts", cpu.values(tokens, hidden), chosen, gates, *stacks, *changes, atol=cpu.between_products(8)
    )


@given(few, widths, widths, st.integers(1, 20), st.booleans())
def test_add_low_rank(cpu, tokens, inputs, outputs, rank, wide):
    a, b = (factor.float() if wide else factor for factor in (cpu.weights(rank, inputs), cpu.weights(outputs, rank)))
    cpu.check("add_low_rank", cpu.values(2, tokens, outputs), cpu.values(2, tokens, inputs), a, b, 0.5)


def test_every_fp8_value_is_read_exactly(cpu):
    values = torch.tensor([code for code in range(256) if code % 128 != 127], dtype=torch.uint8).view(FP8)[:, None]
    out = cpu.kernels.linear(torch.ones(1, 1, dtype=cpu.dtype), BlockScaled(values, torch.ones(2, 1)), None)
    assert torch.equal(out.float(), values.float().T)


@given(
    st.integers(1, 2),
    st.integers(1, 300),
    st.integers(0, 150),
    st.integers(1, 3),
    st.integers(0, 40),
    few,
    widths,
    st.booleans(),
)
def test_attention(cpu, batch, queries, past, heads, nope, pairs, value_width, padded):
    keys, rope = past + queries, 2 * pairs
    metadata = AttentionMetadata(queries, past, torch.rand(batch, keys) < 0.7 if padded else None)
    query, expanded = cpu.values(batch, queries, heads, nope + rope), cpu.values(batch, keys, heads, nope + value_width)
    cpu.check(
        "attention", query, expanded, cpu.values(batch, keys, rope), metadata, 0.3, 0.0, atol=cpu.between_products(2)
    )


@given(st.lists(st.integers(0, 900), min_size=1, max_size=3), st.integers(1, 40), st.integers(1, 9), widths)
def test_a_paged_cache(cpu, pasts, queries, heads, rank):
    batch, width = len(pasts), max(pasts) + queries + 5
    metadata = AttentionMetadata(queries, torch.tensor(pasts), slots=torch.randperm(batch * width).view(batch, width))
    latent, rope_key, new = (
        cpu.values(batch * width, rank),
        cpu.values(batch * width, 4),
        cpu.values(batch, queries, rank),
    )
    with kernels.use_backend("torch"):
        expected = kernels.store(latent.clone(), new, metadata)
    assert torch.equal(cpu.kernels.store(latent, new, metadata), expected)
    query, up = cpu.values(batch, queries, heads, 9), cpu.weights(heads * 12, rank)
    cpu.check("latent_attention", query, latent, rope_key, up, metadata, 0.3, atol=cpu.between_products(8))


@given(few, widths)
def test_sums_and_copies(cpu, tokens, width):
    for name in ("add", "gated", "join"):
        cpu.check(name, cpu.values(2, tokens, width + 1)[..., 1:], cpu.values(2, tokens, width))


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize(("past", "slots"), [(0, [[4]]), (0, [[-1]]), (1, [[0]]), (-1, [[0]])])
def test_a_slot_that_does_not_exist_is_an_error(cpu, past, slots):
    metadata, pool = AttentionMetadata(1, torch.tensor([past]), slots=torch.tensor(slots)), cpu.values(4, 2)
    with pytest.raises(IndexError, match="slot"):
        cpu.kernels.store(pool, cpu.values(1, 1, 2), metadata)
    if not past:
        with pytest.raises(IndexError, match="slot"):
            cpu.kernels.latent_attention(cpu.values(1, 1, 1, 4), pool, pool, cpu.weights(4, 2), metadata, 1.0)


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


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # the stage's own report
def test_an_expert_that_does_not_exist_is_an_error():
    with torch.no_grad(), pytest.raises(IndexError, match="expert"):
        stacks = torch.ones(3, 8, 8), torch.ones(3, 8, 4)
        kernels.routed_experts(torch.ones(1, 8), torch.tensor([[3]]), torch.ones(1, 1), *stacks)
