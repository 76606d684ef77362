"""The FP8 format, and the ops on it against the same ops on dequantised weights."""

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from scaled import random_weight, widened
from torch.testing import assert_close

from mla_moe.modeling import kernels
from mla_moe.modeling.kernels.experts import LowRank, runs_without_waiting
from mla_moe.modeling.kernels.fp8 import FP8, BlockScaled, quantize
from mla_moe.modeling.kernels.routing import RoutingRule

SIDES = st.sampled_from([0, 1, 64, 127, 128, 129, 192, 256, 300])


def test_every_value_widens_as_torch_widens_it(device):
    values = torch.arange(256, dtype=torch.uint8, device=device).view(FP8)[None]
    actual = BlockScaled(values, torch.ones(1, 2, device=device)).dequantize(torch.float32)
    assert_close(actual, values.float(), atol=0, rtol=0, equal_nan=True)


@given(SIDES, SIDES, st.integers(1, 2))
@example(576, 136, 1)
def test_dequantising_follows_the_format(outputs, inputs, parts):
    weights = [random_weight(outputs, inputs) for _ in range(parts)]
    joined = BlockScaled(*map(torch.cat, zip(*weights, strict=True)), parts)
    assert joined.dequantize(torch.float32).equal(torch.cat([widened(*weight) for weight in weights]))


@given(SIDES, SIDES, st.booleans())
def test_quantising_scales_each_block_by_its_own_peak(outputs, inputs, power_of_two):
    weight = widened(*random_weight(outputs, inputs)) * torch.rand(outputs, inputs)
    weight[:128, 128:256] = 0
    values, scales = quantize(weight, power_of_two=power_of_two).tensors
    assert (values.shape, scales.shape) == (weight.shape, (-(-outputs // 128), -(-inputs // 128)))
    for row in range(0, outputs, 128):
        for column in range(0, inputs, 128):
            block = slice(row, row + 128), slice(column, column + 128)
            scale = weight[block].abs().max().clamp(min=1e-4) / 448
            scale = 2 ** scale.log2().ceil() if power_of_two else scale
            assert scales[row // 128, column // 128] == scale
            assert values[block].float().equal((weight[block] / scale).to(FP8).float())


def test_a_stack_is_quantised_part_by_part():
    stack = torch.randn(3, 2 * 192, 130)
    values, scales = quantize(stack, parts=2).tensors
    up = quantize(stack[1, 192:])
    assert values[1, 192:].float().equal(up.values.float()) and scales[1, 2:].equal(up.scales)


@pytest.mark.parametrize("op", ["linear", "swiglu", "routed_experts", "adapted_experts"])
def test_ops_match_and_save_no_wide_weight_for_backward(op, device):
    def both(*shape, parts=1):
        weight = quantize(torch.randn(shape, device=device) * torch.rand(shape[-2], 1, device=device) / 8, parts)
        return weight, weight.dequantize(torch.float32)

    x, gates, a, b = leaves = [
        (torch.randn(shape, device=device) / 2).requires_grad_()
        for shape in ((5, 136), (5, 2), (3, 8, 136), (3, 384, 8))
    ]
    chosen = torch.rand(5, 3, device=device).topk(2).indices
    experts = both(3, 384, 136, parts=2), both(3, 136, 192)
    before, weights, after = {
        "linear": ([x], [both(576, 136)], [None]),
        "swiglu": ([x], [both(192, 136), both(192, 136), both(136, 192)], []),
        "routed_experts": ([x, chosen, gates], experts, []),
        "adapted_experts": ([x, chosen, gates], experts, [LowRank(a, b), None]),
    }[op]

    def run(form):
        out = getattr(kernels, op)(*before, *(pair[form] for pair in weights), *after)
        return (
            (out, *torch.autograd.grad(out.sin().sum(), leaves, materialize_grads=True)) if out.requires_grad else out
        )

    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        actual = run(0)
    assert max(tensor.numel() for tensor in saved if tensor.dtype != FP8) < 192 * 136
    assert_close(actual, expected := run(1))
    with torch.no_grad():
        assert_close(run(0), expected[0], atol=1e-4, rtol=1e-4)


def test_the_triton_kernels_decline_v2s_routing_and_fp8_takes_no_graph():
    pytest.importorskip("triton")
    from mla_moe.modeling.kernels import cuda

    x, gate_up = torch.ones(1, 8), quantize(torch.ones(2, 16, 8), parts=2)
    with torch.no_grad():
        assert not runs_without_waiting(x, 1, gate_up)  # so no CUDA graph is captured
    rule = RoutingRule(2, 2, 1, False, 1.0)
    for bias, changed in ((None, {}), (x[0], {"softmax": True}), (x[0], {"group_top": 1})):
        assert cuda.route(x, torch.ones(8, 8), bias, rule._replace(**changed)) is None
