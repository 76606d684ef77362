"""The experts' lean backward pass, against autograd on full-size weights."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

from mla_moe.modeling.kernels import adapted_experts, groups, matmul, use_backend
from mla_moe.modeling.kernels.experts import LowRank

sides = st.integers(1, 110)


def plainly(x, chosen, gates, gate_up, down, gate_up_change, down_change):
    gate_up, down = (w if c is None else w + c.b @ c.a for w, c in ((gate_up, gate_up_change), (down, down_change)))
    gate, up = torch.einsum("th,tkwh->tkw", x, gate_up[chosen]).chunk(2, -1)
    return torch.einsum("tkw,tkhw,tk->th", F.silu(gate) * up, down[chosen], gates)


def outputs_and_gradients(op, leaves, chosen, adapted):
    x, gates, gate_up, down, *factors = leaves
    changes = (LowRank(*pair) if used else None for pair, used in zip((factors[:2], factors[2:]), adapted, strict=True))
    out = op(x, chosen, gates, gate_up, down, *changes)
    probe = torch.arange(out.numel(), device=out.device).view_as(out).sin()
    return out, *torch.autograd.grad((out * probe).sum(), leaves, materialize_grads=True)


def problem(device, tokens, hidden, width, experts=5, rank=8):
    gates, chosen = torch.rand(tokens, experts - 1, device=device).topk(2)  # the last expert stays idle
    stacks = (2 * width, hidden), (hidden, width), (rank, hidden), (2 * width, rank), (rank, width), (hidden, rank)
    leaves = [torch.randn(tokens, hidden), gates, *(torch.randn(experts, *s) * s[1] ** -0.5 for s in stacks)]
    return [leaf.to(device).requires_grad_() for leaf in leaves], chosen


@pytest.mark.parametrize("backend", ["auto", "torch"])
@given(st.integers(0, 500), sides, sides, st.integers(1, 20), st.tuples(st.booleans(), st.booleans()))
def test_outputs_and_gradients(device, backend, tokens, hidden, width, rank, adapted):
    leaves, chosen = problem(device, tokens, hidden, width, rank=rank)
    with use_backend(backend):
        ours = outputs_and_gradients(adapted_experts, leaves, chosen, adapted)
    assert_close(ours, outputs_and_gradients(plainly, leaves, chosen, adapted), atol=1e-4, rtol=1e-4)


def test_the_cpu_kernels_drop_what_the_reference_drops():
    leaves, chosen = problem("cpu", 450, 70, 37)

    def run(backend):
        def op(*args):
            return adapted_experts(*args[:5], *(change._replace(dropout=0.3) for change in args[5:]))

        torch.manual_seed(1)
        with use_backend(backend):
            return outputs_and_gradients(op, leaves, chosen, (True, True))

    with mock.patch.object(groups, "OneExpert", None):
        ours = run("auto")
    assert_close(ours, run("torch"), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("adapted", [(False, False), (True, True)])
@pytest.mark.parametrize(("backend", "cpu_has_bf16"), [("auto", False), ("torch", False), ("torch", True)])
def test_bf16_stays_within_its_rounding(device, adapted, backend, cpu_has_bf16):
    leaves, chosen = problem(device, 301, 72, 40)
    with (
        use_backend(backend),
        torch.autocast(device, torch.bfloat16),
        mock.patch.object(matmul, "CPU_HAS_BF16", cpu_has_bf16),
    ):
        ours = outputs_and_gradients(adapted_experts, leaves, chosen, adapted)
    for actual, expected in zip(ours, outputs_and_gradients(plainly, leaves, chosen, adapted), strict=True):
        assert (actual - expected).norm() <= 2**-6 * expected.norm()


@pytest.mark.parametrize("adapted", [(False, False), (True, True)])
@pytest.mark.parametrize("tokens", [1, 2, 37])
def test_one_group_for_all_experts_gives_the_same(adapted, tokens):
    """A GPU's path, and torch's on a CPU for few tokens."""
    leaves, chosen = problem("cpu", tokens, 24, 16)
    with use_backend("torch"), mock.patch.object(groups, "OneExpert", None):
        ours = outputs_and_gradients(adapted_experts, leaves, chosen, adapted)
    assert_close(ours, outputs_and_gradients(plainly, leaves, chosen, adapted), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("adapted", [(False, False), (True, True)])
def test_one_group_takes_fp32_factors_on_bf16_experts(adapted):
    leaves, chosen = problem("cpu", 9, 24, 16)
    narrow = [leaf.detach().bfloat16().requires_grad_() if i in (0, 2, 3) else leaf for i, leaf in enumerate(leaves)]
    with use_backend("torch"), mock.patch.multiple(groups, OneExpert=None, CPU_HAS_BF16=True):
        ours = outputs_and_gradients(adapted_experts, narrow, chosen, adapted)
    for actual, expected in zip(ours, outputs_and_gradients(plainly, leaves, chosen, adapted), strict=True):
        assert (actual - expected).norm() <= 2**-6 * expected.norm()


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
@given(st.integers(1, 50), st.integers(60, 90), st.integers(60, 90))
def test_onednn_products_equal_torchs(tokens, inputs, outputs):
    leaves = torch.randn(3, tokens, inputs, requires_grad=True), torch.randn(outputs, inputs, requires_grad=True)
    with mock.patch.object(matmul, "_PREFER_ONEDNN", True):
        results = [
            (out := op(*leaves), *torch.autograd.grad(out.sin().sum(), leaves)) for op in (matmul.matmul, F.linear)
        ]
    assert_close(*results, atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize("kept", [slice(-1, None), slice(1, 3)])
@pytest.mark.parametrize("rows", [1, 2])
def test_a_slice_of_the_tokens_takes_no_batched_product(rows, kept):
    """That would copy a frozen head for each row."""
    x, weight = torch.randn(rows, 5, 8, requires_grad=True)[:, kept], torch.randn(6, 8)
    with FlopCounterMode(display=False) as counter:
        out = matmul.matmul(x, weight)
    assert set(counter.get_flop_counts()["Global"]) == {torch.ops.aten.mm}
    assert_close(out, x @ weight.T)
