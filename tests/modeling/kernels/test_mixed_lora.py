"""The CPU's kernels for a batch of mixed adapters against their references, at sizes that end inside a tile."""

import pytest
import torch
from quantized import random_weight
from torch.testing import assert_close

from mla_moe import use_backend
from mla_moe.modeling.kernels import cpu, mixed_lora
from mla_moe.modeling.kernels.mixed_lora import Factors, RowAdapters

NUMBERS, EXPERTS, HIDDEN, WIDTH = [2, 0, 1, 1], 3, 150, 397


def factors(*experts, inputs, outputs):
    return Factors(torch.randn(2, *experts, 5, inputs) * inputs**-0.5, torch.randn(2, *experts, 5, outputs) / 3)


def assert_agrees(name, *args):
    with use_backend("torch"):
        expected = getattr(mixed_lora, name)(*args)
    assert_close(getattr(cpu, name)(*args), expected, atol=2e-5, rtol=1e-5, equal_nan=True)


@pytest.mark.parametrize("per_row", [1, 19])
def test_a_projection(per_row):
    base, x = torch.randn(4, per_row, WIDTH), torch.randn(4, per_row, HIDDEN + 3)[..., 3:]
    x[2, 0, 0] = torch.nan
    assert_agrees("add_mixed_lora", base, x, RowAdapters(NUMBERS), factors(inputs=HIDDEN, outputs=WIDTH))


@pytest.mark.parametrize(("format", "per_row"), [(None, 1), (None, 50), ("fp8", 3)])
def test_the_experts(format, per_row):
    shapes = (EXPERTS, 2 * WIDTH, HIDDEN), (EXPERTS, HIDDEN, WIDTH)
    stacks = [
        random_weight(format, *shape, parts=parts) if format else torch.randn(shape) * shape[2] ** -0.5
        for shape, parts in zip(shapes, (2, 1), strict=True)
    ]
    changes = [factors(EXPERTS, inputs=inputs, outputs=outputs) for _, outputs, inputs in shapes]
    x, (gates, chosen) = torch.randn(4 * per_row, HIDDEN), torch.rand(4 * per_row, EXPERTS).topk(2)
    assert_agrees("mixed_experts", x, chosen, gates, *stacks, RowAdapters(NUMBERS), *changes)


def test_an_adapter_that_does_not_exist_is_left_to_the_reference():
    x = torch.randn(1, 1, 8)
    assert cpu.add_mixed_lora(x, x, RowAdapters([3]), factors(inputs=8, outputs=8)) is None
