"""An engine on many ranks. Each tensor group has a scheduler of its own, and all take their turns together.

Rank 0 answers HTTP. It gives each order to the group with the fewest, and collects what the groups have written.
Messages travel as JSON, and a cache as safetensors: nothing is unpickled.
"""

from dataclasses import astuple, replace
from typing import Any, Generic, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from pydantic import TypeAdapter

from mla_moe.modeling.parallel import Part
from mla_moe.serving.engine import Engine, Listener
from mla_moe.serving.messages import Cancel, Command, Event, Handover, Load, Order
from mla_moe.serving.policy import Policy

Head = TypeVar("Head")


class _Channel(Generic[Head]):
    """Carries a head and a list of messages from one rank to another."""

    def __init__(self, group: Any, shape: Any) -> None:
        self.group, self.adapter = group, TypeAdapter(shape)

    def send(self, rank: int, head: Head, messages: list[Any]) -> None:
        light = [replace(each, tensors=b"") if isinstance(each, Handover) else each for each in messages]
        caches = [each.tensors for each in messages if isinstance(each, Handover)]
        for frame in (self.adapter.dump_json((head, light)), *caches):
            dist.send(torch.tensor([len(frame)]), rank, self.group)
            dist.send(torch.from_numpy(np.frombuffer(frame, np.uint8).copy()), rank, self.group)

    def receive(self, rank: int) -> tuple[Head, list[Any]]:
        head, messages = self.adapter.validate_json(self._frame(rank))
        for each in messages:
            if isinstance(each, Handover):
                each.tensors = self._frame(rank)
        return head, messages

    def _frame(self, rank: int) -> bytes:
        dist.recv(length := torch.tensor([0]), rank, self.group)
        dist.recv(frame := torch.empty(int(length), dtype=torch.uint8), rank, self.group)
        return frame.numpy().tobytes()


class SpreadEngine(Engine):
    """Rank 0 calls `run`, and the others `follow`. A failed pass ends them all, since they would be out of step."""

    def __init__(self, part: Part, policy: Policy) -> None:
        self.part, self.width, group = part, len(part.grid.tensor), dist.new_group(backend="gloo")
        self.groups = dist.get_world_size() // self.width
        self._down = _Channel[bool](group, tuple[bool, list[Command]])  # whether to go on
        self._up = _Channel[tuple[bool, Load]](group, tuple[tuple[bool, Load], list[Event]])  # whether it is idle
        self._homes = [set[int]() for _ in range(self.groups)]  # each group's orders
        # The ranks of a tensor group must decide alike, and any group must be able to take any order.
        dist.all_reduce(slots := torch.tensor([policy.slots]), dist.ReduceOp.MIN, group)
        with part.lockstep():
            super().__init__(part.model, replace(policy, slots=int(slots)))

    def run(self, listener: Listener) -> None:
        others, all_idle = range(1, dist.get_world_size()), True
        while (commands := self._commands(all_idle)) is not None:
            by_group = self._routed(commands)
            for rank in others:
                self._down.send(rank, True, by_group[rank // self.width])
            reports = [self._turn(by_group[0]), *map(self._up.receive, others[self.width - 1 :: self.width])]
            all_idle = all(is_idle for (is_idle, _), _ in reports)
            load = Load(*map(sum, zip(*(astuple(own) for (_, own), _ in reports), strict=True)))
            listener([event for _, events in reports for event in events], load)
        for rank in others:
            self._down.send(rank, False, [])

    def follow(self) -> None:
        while True:
            goes_on, commands = self._down.receive(0)
            if not goes_on:
                return
            report = self._turn(commands)
            if self.part.grid.tensor.index == 0:
                self._up.send(0, *report)

    def _turn(self, commands: list[Command]) -> tuple[tuple[bool, Load], list[Event]]:
        with self.part.lockstep():
            events = self.scheduler.turn(commands)
        return (self.scheduler.is_idle, self.scheduler.load()), events

    def _routed(self, commands: list[Command]) -> list[list[Command]]:
        by_group: list[list[Command]] = [[] for _ in range(self.groups)]
        for command in commands:
            if isinstance(command, Order):
                min(self._homes, key=len).add(command.id)
            for own, orders in zip(by_group, self._homes, strict=True):
                if command.id in orders:
                    own.append(command)
                if isinstance(command, Cancel) and command.choice is None:  # it follows every order, at its end
                    orders.discard(command.id)
        return by_group
