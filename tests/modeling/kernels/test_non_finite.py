"""A NaN or an infinity in any input or weight: a kernel's result is not finite wherever its reference's is."""

import itertools

import gpus
import pytest
import tiny
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from mla_moe.modeling import kernels
from mla_moe.modeling.kernels.experts import LowRank
from mla_moe.modeling.kernels.fp8 import FP8, quantize
from mla_moe.modeling.kernels.indexer import Selection
from mla_moe.modeling.kernels.metadata import AttentionMetadata
from mla_moe.modeling.kernels.mixed_lora import Factors, RowAdapters
from mla_moe.modeling.kernels.routing import RoutingRule

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # from the NumPy of Triton's interpreter
NON_FINITE = (torch.nan, torch.inf, -torch.inf)
RULES = [RoutingRule(3, 4, 2, True, 2.5), RoutingRule(1, 1, 1, False, 1.0), RoutingRule(6, 4, 2, False, 1.0)]
SOFTMAX_RULE = RoutingRule(3, 4, 2, False, 16.0, softmax=True, group_top=1)


def calls(dtype):
    """Each op's name and arguments. Every key is visible to the last query."""

    def values(*shape):
        return torch.randn(shape).to(dtype)

    x, (gates, chosen), sides = values(3, 37), torch.rand(3, 4).topk(2), [(42, 37), (37, 21)]
    yield "rms_norm", (x, values(37), 1e-5)
    yield "add_low_rank", (values(3, 21), x, values(5, 37), values(21, 5), 0.5)
    yield "linear", (x, values(21, 37), values(21))
    for name in ("add", "gated", "join"):
        yield name, (x, values(3, 37))
    for interleaved in (False, True):
        yield "rotate", (values(2, 3, 2, 9), values(2, 3, 6), torch.randn(1, 3, 6), interleaved)
    for rule in (*RULES, SOFTMAX_RULE):
        yield "route", (x, values(12, 37) / 6, torch.randn(12), rule)
    stacks = [values(4, *each) for each in sides]
    lora = [LowRank(torch.randn(4, 3, each.shape[2]), torch.randn(4, each.shape[1], 3)) for each in stacks]
    yield "adapted_experts", (x, chosen, gates, *stacks, *lora)
    for stored in (lambda weight, parts=1: weight, quantize):
        yield "linear", (values(19, 150), stored(values(21, 150)), None)
        yield "swiglu", (x, stored(values(21, 37)), stored(values(21, 37)), stored(values(37, 21)))
        yield "routed_experts", (x, chosen, gates, stored(stacks[0], 2), stored(stacks[1]))
        for keys in (1, 2, 150):
            cached, up = (values(2, keys, 11), values(2, keys, 4)), stored(values(2 * 12, 11))
            yield "latent_attention", (values(2, 1, 2, 9), *cached, up, AttentionMetadata(1, keys - 1), 0.3)
    for queries, keys in ((1, 1), (1, 2), (1, 150), (20, 20)):
        cached, metadata = (values(2, keys, 2, 12), values(2, keys, 4)), AttentionMetadata(queries, keys - queries)
        yield "attention", (values(2, queries, 2, 9), *cached, metadata, 0.3, 0.0)
    metadata = AttentionMetadata(1, torch.tensor([1, 0]), slots=torch.arange(4).view(2, 2))
    yield "store", (values(4, 5), values(2, 1, 5), metadata)
    yield "concatenate", (x, values(2, 37))
    yield "scale", (values(1, 3, 37), torch.randn(1, 3, 1))
    yield "layer_norm", (x, values(37), values(37), 1e-5)
    yield "rotate_leading", (values(2, 3, 2, 9), torch.randn(1, 3, 6), False)
    yield "top_keys", (values(1, 1, 2, 6), values(1, 9, 6), values(1, 1, 2), AttentionMetadata(1, 8), 3)
    selection = Selection(torch.tensor([[[0, 2, 3]]]), torch.tensor([[2]]))
    yield "sparse_latent_attention", (values(1, 1, 2, 9), values(4, 11), values(4, 4), values(24, 11), selection, 0.3)
    adapters, factors = RowAdapters([1, 0, 1]), [Factors(values(1, 4, 3, i), values(1, 4, 3, o)) for o, i in sides]
    yield "add_mixed_lora", (values(3, 21), x, adapters, Factors(values(1, 3, 37), values(1, 3, 21)))
    yield "mixed_experts", (x, chosen, gates, *stacks, adapters, *factors)


def corrupted(args, repeats):
    """Puts each value at a random place of each floating tensor in turn, and yields while it is there."""
    tensors = [each for each in tree_leaves(args) if torch.is_tensor(each) and each.is_floating_point()]
    for (index, tensor), value, _ in itertools.product(enumerate(tensors), NON_FINITE, range(repeats)):
        if tensor.dtype == FP8:  # it has no infinity, and a NaN of either sign
            tensor, value = tensor.view(torch.uint8), 0xFF if value < 0 else 0x7F
        place = tuple(int(torch.randint(size, ())) for size in tensor.shape)
        before, tensor[place] = tensor[place].clone(), value
        yield f"{value} at {place} of tensor {index}"
        tensor[place] = before


def assert_agrees(package, name, args, where):
    result = getattr(package, name)(*args)
    with kernels.use_backend("torch"):
        expected = getattr(kernels, name)(*args)
    if name == "route":
        assert all(len(set(row) & set(range(12))) == len(row) for row in result.chosen.tolist()), where
    if name == "top_keys":
        assert len({*result.slots.flatten().tolist()} & {*range(9)}) == 3, where
    if name == "attention":  # whether 0 * NaN from a masked key counts depends on the tiling, in torch too
        result, expected = result[:, -1], expected[:, -1]
    for own, reference in zip(tree_leaves(result), tree_leaves(expected), strict=True):
        assert not (own.isfinite() & ~reference.isfinite()).any(), f"{name}: {where}"


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_cpu_kernels(dtype, monkeypatch):
    cpu = pytest.importorskip("mla_moe.modeling.kernels.cpu")
    tested = {"Tape", "constant", "dequantize", "fused_group"}  # these two have tests of their own
    for module in (cpu.dense, cpu.experts, cpu.mixed_lora):  # or a CPU with matrix instructions would decline
        monkeypatch.setattr(module, "token_limit", lambda *_: torch.inf)
    for name, args in calls(dtype):
        tested.add(name)
        for where in corrupted(args, repeats=4):
            assert_agrees(cpu, name, args, where)
    assert tested == set(cpu.__all__)


def test_the_cpus_training_kernels():
    args = next(args for name, args in calls(torch.float32) if name == "adapted_experts")

    def finite(backend):
        own = tree_map_only(torch.Tensor, lambda each: each.clone().requires_grad_(each.is_floating_point()), args)
        with kernels.use_backend(backend):
            out = kernels.adapted_experts(*own)
        return torch.cat([out, *torch.autograd.grad(out.sum(), own[0])]).isfinite()

    for where in corrupted(args, repeats=2):
        assert torch.equal(finite("auto"), finite("torch")), where


@pytest.mark.parametrize("rule", RULES)
def test_triton_routing(rule):
    cuda = pytest.importorskip("mla_moe.modeling.kernels.cuda")
    args = *((torch.randn(shape) / 2).to(gpus.DEVICE) for shape in ((1, 16), (12, 16), (12,))), rule
    for where in corrupted(args, repeats=1):
        assert_agrees(cuda, "route", args, where)


@pytest.mark.parametrize(("package", "device"), [("cpu", "cpu"), ("cuda", gpus.DEVICE)])
@pytest.mark.parametrize("value", NON_FINITE)
def test_chosen_experts_are_distinct_when_no_bias_is_finite(package, device, value):
    args = torch.randn(1, 16), torch.randn(12, 16), torch.full((12,), value)
    package = pytest.importorskip(f"mla_moe.modeling.kernels.{package}")
    assert_agrees(package, "route", (*(each.to(device) for each in args), RULES[0]), value)


@torch.no_grad()
def test_the_whole_model():
    model, ids = tiny.model(num_hidden_layers=2, num_nextn_predict_layers=0), tiny.tokens(2, 5)

    def last_logits():
        """Of a prefill, and of a decode step."""
        prefill = model(ids[:, :-1], use_cache=True)
        decode = model(ids[:, -1:], past_key_values=prefill.past_key_values)
        return torch.stack([prefill.logits[:, -1], decode.logits[:, -1]])

    spoiled = 0
    for name, tensor in model.state_dict().items():
        for where in corrupted([tensor], repeats=1):
            with kernels.use_backend("torch"):
                expected = last_logits().isfinite()
            assert not (last_logits().isfinite() & ~expected).any(), f"{name}: {where}"
            spoiled += not expected.all()
    assert spoiled > 50
