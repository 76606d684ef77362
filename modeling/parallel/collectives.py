"""The all-to-all that carries tokens to their experts and back: asynchronous, and differentiable."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from mla_moe.modeling.kernels.fp8 import RowScaled, dequantize_rows, quantize_rows
from mla_moe.modeling.parallel.overlap import switch_micro_batch


@dataclass
class Link:
    """Ranks that exchange tokens. `sent` counts the bytes that this one sent, and `waited` its seconds idle."""

    peers: DeviceMesh
    delay: float = 0  # no transfer ends sooner, in seconds: to try out a slower network
    sent: int = 0
    waited: float = 0


class AllToAll:
    """An asynchronous all-to-all. Constructing it starts it, and `wait` returns the received columns.

    Args:
        link: The ranks that take part.
        columns: [rows, width] tensors of any dtypes, which are sent as one message.
        sends: How many rows go to each rank.
        receives: How many rows come from each rank.
    """

    def __init__(self, link: Link, columns: Sequence[Tensor], sends: list[int], receives: list[int]) -> None:
        self.link, self.due = link, time.perf_counter() + link.delay
        self.layouts = [(each.dtype, each.shape[1]) for each in columns]
        as_bytes = [each.flatten().view(torch.uint8).view(len(each), each.shape[1] * each.itemsize) for each in columns]
        self.widths = [each.shape[1] for each in as_bytes]
        message = as_bytes[0] if len(columns) == 1 else torch.cat(as_bytes, 1)
        self.received = message.new_empty(sum(receives), message.shape[1])
        self.work: Any = dist.all_to_all_single(self.received, message, receives, sends, link.peers.get_group(), True)
        link.sent += (sum(sends) - sends[link.peers.get_local_rank()]) * message.shape[1]

    def wait(self) -> list[Tensor]:
        started = time.perf_counter()
        self.work.wait()
        if self.link.delay:
            time.sleep(max(0, self.due - time.perf_counter()))
        self.link.waited += time.perf_counter() - started
        columns = self.received.split(self.widths, 1)
        if len(columns) > 1:  # a view as a wider dtype needs aligned memory
            columns = tuple(each.clone(memory_format=torch.contiguous_format) for each in columns)
        return [
            each.flatten().view(dtype).view(len(each), width)
            for each, (dtype, width) in zip(columns, self.layouts, strict=True)
        ]


class TokenExchange:
    """A differentiable `AllToAll`. What runs between `start` and `finish` overlaps it, in the backward pass too.

    Args:
        link: The ranks that take part.
        sends: How many rows go to each rank.
        receives: How many rows come from each rank.
        fp8: Whether to quantize the first column, with a straight-through gradient. Its scales are powers of two
            (§3.3.3), so a second hop loses nothing more.
    """

    def __init__(self, link: Link, sends: list[int], receives: list[int], fp8: bool = False) -> None:
        self.link, self.sends, self.receives, self.fp8 = link, sends, receives, fp8
        self.pending: list[AllToAll] = []

    def start(self, *columns: Tensor) -> Tensor:
        """Start sending `columns`. Returns a handle for `finish`."""
        self.dtype, self.has_grad = columns[0].dtype, [each.is_floating_point() for each in columns]
        return _Start.apply(self, *columns)

    def finish(self, handle: Tensor) -> tuple[Tensor, ...]:
        return _Finish.apply(self, handle)

    def wait(self) -> list[Tensor]:
        switch_micro_batch()
        return self.pending.pop().wait()


class _Start(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, exchange: TokenExchange, *columns: Tensor) -> Tensor:
        ctx.exchange = exchange
        message = (*quantize_rows(columns[0], power_of_two=True), *columns[1:]) if exchange.fp8 else columns
        exchange.pending.append(AllToAll(exchange.link, message, exchange.sends, exchange.receives))
        return columns[0].new_empty(0)

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> tuple[Tensor | None, ...]:
        grads = iter(ctx.exchange.wait())
        return None, *(next(grads) if has_grad else None for has_grad in ctx.exchange.has_grad)


class _Finish(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, exchange: TokenExchange, handle: Tensor) -> tuple[Tensor, ...]:
        ctx.exchange = exchange
        columns = exchange.wait()
        if exchange.fp8:
            columns[:2] = [dequantize_rows(RowScaled(*columns[:2])).to(exchange.dtype)]
        return tuple(columns)

    @staticmethod
    def backward(ctx: Any, *output_grads: Tensor) -> tuple[None, Tensor]:
        exchange = ctx.exchange
        grads = [grad.contiguous() for grad, wanted in zip(output_grads, exchange.has_grad, strict=True) if wanted]
        exchange.pending.append(AllToAll(exchange.link, grads, exchange.receives, exchange.sends))
        return None, grads[0].new_empty(0)
