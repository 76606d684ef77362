"""The engine on many ranks. Each tensor-parallel group has its own scheduler, and all of them step together.

Rank 0 serves HTTP. It routes each request to the group with the fewest, and gathers every group's events. Messages are
sent as JSON, and a KV cache as safetensors: nothing is unpickled.
"""

from dataclasses import astuple, replace
from typing import Any, Generic, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from pydantic import TypeAdapter

from mla_moe.modeling.parallel import Part
from mla_moe.serving.engine import Engine, Listener
from mla_moe.serving.messages import Cancel, Command, EngineRequest, Event, KvTransfer, Stats
from mla_moe.serving.scheduler_config import SchedulerConfig

Header = TypeVar("Header")


class _Channel(Generic[Header]):
    """Sends a header and a list of messages from one rank to another."""

    def __init__(self, group: Any, shape: Any) -> None:
        self.group, self.adapter = group, TypeAdapter(shape)

    def send(self, rank: int, header: Header, messages: list[Any]) -> None:
        light = [replace(each, tensors=b"") if isinstance(each, KvTransfer) else each for each in messages]
        caches = [each.tensors for each in messages if isinstance(each, KvTransfer)]
        for frame in (self.adapter.dump_json((header, light)), *caches):
            dist.send(torch.tensor([len(frame)]), rank, self.group)
            dist.send(torch.from_numpy(np.frombuffer(frame, np.uint8).copy()), rank, self.group)

    def receive(self, rank: int) -> tuple[Header, list[Any]]:
        header, messages = self.adapter.validate_json(self._frame(rank))
        for each in messages:
            if isinstance(each, KvTransfer):
                each.tensors = self._frame(rank)
        return header, messages

    def _frame(self, rank: int) -> bytes:
        dist.recv(length := torch.tensor([0]), rank, self.group)
        dist.recv(frame := torch.empty(int(length), dtype=torch.uint8), rank, self.group)
        return frame.numpy().tobytes()


class DistributedEngine(Engine):
    """Rank 0 calls `run`, and the others `follow`. A failed step ends all ranks, since they would be out of sync.

    Args:
        part: This rank's part of the parallelized model.
        config: The scheduler's configuration. All ranks take the smallest `slots`.
    """

    def __init__(self, part: Part, config: SchedulerConfig) -> None:
        self.part, self.tp_size, group = part, part.mesh.tensor.size(), dist.new_group(backend="gloo")
        self.groups = dist.get_world_size() // self.tp_size
        self._down = _Channel[bool](group, tuple[bool, list[Command]])  # whether to keep running
        self._up = _Channel[tuple[bool, Stats]](group, tuple[tuple[bool, Stats], list[Event]])  # whether it is idle
        self._assigned = [set[int]() for _ in range(self.groups)]  # each group's request ids
        # The ranks of a tensor group must decide alike, and any group must be able to take any request.
        dist.all_reduce(slots := torch.tensor([config.slots]), dist.ReduceOp.MIN, group)
        with part.lockstep():
            super().__init__(part.model, replace(config, slots=int(slots)))

    def run(self, listener: Listener) -> None:
        others, all_idle = range(1, dist.get_world_size()), True
        while (commands := self._commands(all_idle)) is not None:
            by_group = self._route(commands)
            for rank in others:
                self._down.send(rank, True, by_group[rank // self.tp_size])
            reports = [self._step(by_group[0]), *map(self._up.receive, others[self.tp_size - 1 :: self.tp_size])]
            all_idle = all(is_idle for (is_idle, _), _ in reports)
            stats = Stats(*map(sum, zip(*(astuple(own) for (_, own), _ in reports), strict=True)))
            listener([event for _, events in reports for event in events], stats)
        for rank in others:
            self._down.send(rank, False, [])

    def follow(self) -> None:
        while True:
            keep_running, commands = self._down.receive(0)
            if not keep_running:
                return
            report = self._step(commands)
            if self.part.mesh.tensor.get_local_rank() == 0:
                self._up.send(0, *report)

    def _step(self, commands: list[Command]) -> tuple[tuple[bool, Stats], list[Event]]:
        with self.part.lockstep():
            events = self.scheduler.step(commands)
        return (self.scheduler.is_idle, self.scheduler.stats()), events

    def _route(self, commands: list[Command]) -> list[list[Command]]:
        by_group: list[list[Command]] = [[] for _ in range(self.groups)]
        for command in commands:
            if isinstance(command, EngineRequest):
                min(self._assigned, key=len).add(command.id)
            for own, requests in zip(by_group, self._assigned, strict=True):
                if command.id in requests:
                    own.append(command)
                if isinstance(command, Cancel) and command.choice is None:  # sent for every request when it ends
                    requests.discard(command.id)
        return by_group
