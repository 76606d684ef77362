"""Backward passes in two parts (§3.2.1): the inputs' gradients, which another stage waits for, and later the weights'.

torch's pipelines split a pass by running its graph twice. Our fused ops and all-to-alls would then do all their work
twice, so the ops that hold most weights put that part aside themselves.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from mla_moe.modeling.kernels.backends import is_tracing
from mla_moe.modeling.kernels.matmul import compute_dtype, matmul

Work = Callable[[], Any]

_is_splittable = ContextVar("is_splittable", default=False)
_deferred = ContextVar[list[Work] | None]("deferred", default=None)


@contextmanager
def _setting(variable: ContextVar[Any], value: Any) -> Iterator[Any]:
    token = variable.set(value)
    try:
        # On a thread of its own, backward would not see the variable.
        with torch.autograd.set_multithreading_enabled(False):
            yield value
    finally:
        variable.reset(token)


def splittable(enabled: bool = True) -> Any:
    """A block for forward passes and their backward passes, of which some are to run under `deferring`."""
    return _setting(_is_splittable, enabled)


def deferring(enabled: bool = True) -> Any:
    """A block for a backward pass. It yields the calls that will add the weights' gradients, or None if not enabled."""
    return _setting(_deferred, [] if enabled else None)


def may_defer(*weights: Any) -> bool:
    """Whether a forward pass should prepare for deferring the gradients of these `weights`."""
    if is_tracing() or not (_is_splittable.get() and torch.is_grad_enabled()):
        return False
    return all(isinstance(weight, Tensor) and weight.requires_grad for weight in weights)


class WeightGradients:
    """The weights' part of one op's backward pass. With no `weights`, or outside `deferring`, it runs at once."""

    def __init__(self, weights: Sequence[Tensor | None] | None) -> None:
        self.weights, self.queue = weights or (), _deferred.get() if weights else None

    def run(self, work: Work) -> None:
        work() if self.queue is None else self.queue.append(work)

    def results(self, get: Callable[[], Sequence[Tensor | None]]) -> Sequence[Tensor | None]:
        """What `backward` returns for the weights. `get` has their gradients, once all that was to `run` has."""
        if self.queue is None:
            return get()

        def accumulate() -> None:
            pairs = [(weight, grad) for weight, grad in zip(self.weights, get(), strict=True) if grad is not None]
            weights, grads = zip(*pairs, strict=True)
            torch.autograd.backward(weights, grads)

        self.queue.append(accumulate)
        return [None] * len(self.weights)


def splittable_matmul(x: Tensor, weight: Any) -> Tensor:
    return _SplittableMatmul.apply(x.to(compute_dtype(x)), weight)


class _SplittableMatmul(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        ctx.weight = weight  # itself: checkpointing would hand back a copy, which no gradient can reach it through
        return matmul(x, weight)

    @staticmethod
    def backward(ctx: Any, *output_grads: Tensor) -> tuple[Tensor | None, ...]:
        (x,), (grad,), weight = ctx.saved_tensors, output_grads, ctx.weight
        x_grad = matmul(grad, weight.to(grad.dtype).T) if ctx.needs_input_grad[0] else None
        rows, row_grads = x.detach().reshape(-1, x.shape[-1]), grad.reshape(-1, len(weight))
        return x_grad, *WeightGradients([weight]).results(lambda: [matmul(row_grads.T, rows.T).to(weight.dtype)])
