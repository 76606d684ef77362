"""LoRA on a batch whose rows have different adapters. The base's weights are read once for all of them."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor

from mla_moe.modeling.kernels.backends import accelerated
from mla_moe.modeling.kernels.elementwise import constant
from mla_moe.modeling.kernels.experts import LowRank, adapted_experts
from mla_moe.modeling.kernels.weights import Weight


class RowAdapters:
    """The number of each row's adapter. They count from 1, and 0 is the base alone."""

    def __init__(self, numbers: Sequence[int]) -> None:
        self.numbers = constant(torch.tensor(numbers, device="cpu"))
        self._runs = [(number, len(list(rows))) for number, rows in groupby(numbers)]

    def runs(self, length: int) -> Iterator[tuple[int, slice]]:
        """Each run of rows with one adapter: its number, and its slice of `length` items that the rows share evenly."""
        start = 0
        for number, rows in self._runs:
            end = start + rows * length // len(self.numbers)
            yield number, slice(start, end)
            start = end


class Factors(NamedTuple):
    """All adapters' factors for one matrix or one stack of experts. Lower ranks are padded with zeros."""

    a: Tensor  # [adapters, rank, inputs], or [adapters, experts, rank, inputs]
    b: Tensor  # the same with outputs in place of inputs. It includes the scale.


@accelerated
def concatenate(*parts: Tensor) -> Tensor:
    return torch.cat(parts)


@accelerated
def add_mixed_lora(base: Tensor, x: Tensor, adapters: RowAdapters, factors: Factors) -> Tensor:
    def adapted(number: int, rows: slice) -> Tensor:
        return base[rows] + x[rows] @ factors.a[number - 1].T @ factors.b[number - 1] if number else base[rows]

    return torch.cat([adapted(*run) for run in adapters.runs(len(x))])


@accelerated
def mixed_experts(
    x: Tensor,  # [tokens, hidden], row after row
    chosen: Tensor,
    gates: Tensor,
    gate_up: Weight,
    down: Weight,
    adapters: RowAdapters,
    gate_up_factors: Factors,
    down_factors: Factors,
) -> Tensor:
    def adapted(number: int, own: slice) -> Tensor:
        changes = (LowRank(a[number - 1], b[number - 1].mT) if number else None for a, b in both)
        return adapted_experts(x[own], chosen[own], gates[own], gate_up, down, *changes)

    both = gate_up_factors, down_factors
    return torch.cat([adapted(*run) for run in adapters.runs(len(x))])
