"""A batch's choices of expert in groups, and the matmuls on a group.

The CPU's kernels and a GPU take all experts as one group. With torch on a CPU, each expert is a group of its own, whose
rows then stay in the cache from the gather to the combine, unless they are so few that Python would cost more.
"""

from abc import ABC, abstractmethod
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from mla_moe.modeling.kernels.backends import capability
from mla_moe.modeling.kernels.matmul import CPU_HAS_BF16, matmul
from mla_moe.modeling.kernels.weights import Weight

SIDE_MULTIPLE = 8  # what `grouped_mm` needs of a matrix
_FEW_ROWS = 16  # for each expert
_MAX_BATCHED_TOKENS = 128  # up to here, multiplying by every expert costs a GPU no more than reading every expert
_COST_OF_A_COPY = 3  # a gathered matrix is read, written and read again
_MAX_COPIED_BYTES = 2**31


class Projection(NamedTuple):
    """A stack of matrices, with its optional LoRA factors and the dropout mask of their input."""

    weight: Weight
    a: Any
    b: Any
    mask: Tensor | None


def _matrices(stack: Weight, index: int | Tensor | None, dtype: torch.dtype, transposed: bool) -> Tensor:
    """Some of a stack's matrices, or with no index all of them. Only those are dequantized."""
    if isinstance(stack, Tensor):
        matrices = (stack if index is None else stack[index]).to(dtype)
    else:
        matrices = (stack if index is None else stack.expert(index)).dequantize(dtype)
    return matrices.mT if transposed else matrices


class Group(ABC):
    """Some choices, as rows, and the steps of the experts on them."""

    tokens: Tensor  # of each row

    @abstractmethod
    def gates(self, flat_gates: Tensor) -> Tensor: ...

    @abstractmethod
    def times(self, rows: Tensor, stack: Weight, transposed: bool) -> Tensor:
        """`F.linear` of each row with its expert's matrix."""

    @abstractmethod
    def add_by_token(self, rows: Tensor, total: Tensor) -> Tensor: ...

    def gather(self, matrix: Tensor) -> Tensor:
        return matrix.index_select(0, self.tokens)

    def dropped(self, rows: Tensor, mask: Tensor | None) -> Tensor:
        return rows if mask is None else rows * self.gather(mask)

    def project(self, rows: Tensor, projection: Projection, backward: bool = False) -> tuple[Tensor, Tensor | None]:
        """The output and the narrow rows between the factors, or going `backward`, the gradients of input and those."""
        weight, a, b, mask = projection
        out = self.times(rows, weight, backward)
        if a is None:
            return out, None
        if backward:
            narrow = self.times(rows, b, True)
            return out.add_(self.dropped(self.times(narrow, a, True), mask)), narrow
        narrow = self.times(self.dropped(rows, mask), a, False)
        return out.add_(self.times(narrow, b, False)), narrow

    def activate(self, both: Tensor, weights: Tensor) -> Tensor:
        gate, up = both.chunk(2, 1)
        return F.silu(gate).mul_(up).mul_(weights.to(both.dtype))

    def activate_backward(self, both: Tensor, weights: Tensor, grad: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The activations again, and the gradients of `both` and `weights`. It overwrites `grad`."""
        (gate, up), narrowed = both.chunk(2, 1), weights.to(both.dtype)
        gated = F.silu(gate)
        activation = gated * up
        weights_grad = (grad * activation).sum(1, dtype=weights.dtype)
        grad *= narrowed
        both_grad = torch.cat([torch.ops.aten.silu_backward(grad * up, gate), gated.mul_(grad)], 1)
        return activation.mul_(narrowed), both_grad, weights_grad


class OneExpert(Group):
    """Its rows are padded, with a gate of zero, to one of eight counts per doubling: oneDNN compiles for each shape."""

    def __init__(self, expert: int, choices: Tensor, top_k: int) -> None:
        self.expert, self.choices = expert, choices
        self.padding = -len(choices) % 2 ** max(0, len(choices).bit_length() - 4)
        self.tokens = torch.cat([choices, choices[: self.padding]]) // top_k

    def gates(self, flat_gates: Tensor) -> Tensor:
        return F.pad(flat_gates.index_select(0, self.choices), (0, self.padding))[:, None]

    def times(self, rows: Tensor, stack: Weight, transposed: bool) -> Tensor:
        return matmul(rows, _matrices(stack, self.expert, rows.dtype, transposed))

    def write_outer(self, left: Tensor, right: Tensor, stack: Tensor, mask: Tensor | None = None) -> Tensor:
        """Set each expert's matrix to `left.T @ right` over its rows."""
        stack[self.expert] = matmul(left.T, self.dropped(right, mask).T)
        return stack

    def add_by_token(self, rows: Tensor, total: Tensor) -> Tensor:
        return total.index_add_(0, self.tokens, rows.to(total.dtype))


class AllExperts(Group):
    """The same, for the only group that there is: so its results replace what they are given."""

    def __init__(self, ends: Tensor, choices: Tensor, top_k: int) -> None:
        self.ends, self.choices, self.tokens = ends, choices, choices // top_k
        places = torch.arange(len(choices), device=choices.device)
        self.rows_of_tokens = torch.empty_like(choices).scatter_(0, choices, places).view(-1, top_k)

    def gates(self, flat_gates: Tensor) -> Tensor:
        return flat_gates.index_select(0, self.choices)[:, None]

    def times(self, rows: Tensor, stack: Weight, transposed: bool) -> Tensor:
        return F.grouped_mm(rows, _matrices(stack, None, rows.dtype, transposed).mT, offs=self.ends)

    def write_outer(self, left: Tensor, right: Tensor, stack: Tensor, mask: Tensor | None = None) -> Tensor:
        return F.grouped_mm(left.T, self.dropped(right, mask), offs=self.ends)

    def add_by_token(self, rows: Tensor, total: Tensor) -> Tensor:
        return F.embedding_bag(self.rows_of_tokens, rows, mode="sum")  # a gather and a sum, without atomics


class BatchedExperts(Group):
    """A decode step's tokens in one `bmm`, which never makes the host wait. It has no backward pass.

    A few choices each get a copy of their expert. With more, every expert takes every token, and most rows are dropped.
    """

    def __init__(self, chosen: Tensor, experts: int, copy: bool) -> None:
        count, top_k = chosen.shape
        self.index, rows = (
            chosen.flatten() if copy else None,
            torch.arange(count * (top_k if copy else experts), device=chosen.device),
        )
        self.tokens = rows // top_k if copy else rows % count
        self.rows_of_tokens = rows.view_as(chosen) if copy else chosen * count + rows[:count, None]

    def gates(self, flat_gates: Tensor) -> Tensor:
        return flat_gates.new_zeros(len(self.tokens)).scatter_(0, self.rows_of_tokens.flatten(), flat_gates)[:, None]

    def times(self, rows: Tensor, stack: Weight, transposed: bool) -> Tensor:
        matrices = _matrices(stack, self.index, rows.dtype, transposed)
        return (rows.unflatten(0, (len(matrices), -1)) @ matrices.mT).flatten(0, 1)

    def add_by_token(self, rows: Tensor, total: Tensor) -> Tensor:
        return F.embedding_bag(self.rows_of_tokens, rows, mode="sum")


Method = Literal["one by one", "grouped", "grouped on the host", "batched", "batched copies"]


def choose_method(stack: Weight, dtype: torch.dtype, tokens: int, top_k: int, is_aligned: bool = True) -> Method:
    """How to multiply by `stack`, the larger of the two. `is_aligned` says whether all other sides suit `grouped_mm`.

    torch's `grouped_mm` is a kernel only for bf16 on Hopper and Blackwell. Otherwise it waits for the groups' sizes,
    and loops in C++.
    """
    (experts, outputs, inputs), is_plain = stack.shape, isinstance(stack, Tensor)
    values = stack if isinstance(stack, Tensor) else stack.tensors[0]
    is_aligned = is_aligned and not (outputs // 2 % SIDE_MULTIPLE or inputs % SIDE_MULTIPLE) and tokens > 0
    if values.is_cpu:
        is_fast = dtype == torch.float32 or (dtype == torch.bfloat16 and CPU_HAS_BF16)
        is_small = values.dtype == dtype and tokens * top_k <= _FEW_ROWS * experts
        return "grouped" if is_aligned and is_fast and is_small else "one by one"

    def can_copy(count: int) -> bool:
        return count * outputs * inputs * dtype.itemsize <= _MAX_COPIED_BYTES

    has_kernel = is_aligned and dtype == torch.bfloat16 and capability(values)[0] in (9, 10)
    if 0 < tokens <= _MAX_BATCHED_TOKENS and not torch.is_grad_enabled() and not (has_kernel and values.dtype == dtype):
        if _COST_OF_A_COPY * tokens * top_k <= experts and can_copy(tokens * top_k):
            return "batched copies"
        if not has_kernel and (is_plain or can_copy(experts)):
            return "batched"
    if is_aligned and capability(values) >= (8, 0) and dtype.itemsize <= 4 and (is_plain or can_copy(experts)):
        return "grouped" if has_kernel else "grouped on the host"
    return "one by one"


def sort_choices(chosen: Tensor, experts: int) -> tuple[Tensor, Tensor]:
    """The places in the flattened `chosen`, by expert, and where each expert's end."""
    numbers, choices = chosen.flatten().sort(stable=True)
    return choices, torch.searchsorted(numbers, torch.arange(experts, device=chosen.device), right=True, out_int32=True)


def group_choices(chosen: Tensor, experts: int, method: Method) -> list[Group]:
    if method.startswith("batched"):
        return [BatchedExperts(chosen, experts, copy=method == "batched copies")]
    choices, ends = sort_choices(chosen, experts)
    if method != "one by one":
        return [AllExperts(ends, choices, chosen.shape[1])]
    by_expert = enumerate(choices.tensor_split(ends[:-1].tolist()))
    return [OneExpert(expert, own, chosen.shape[1]) for expert, own in by_expert if len(own)]
