"""Runs the scheduler's turns on the thread that loaded the model, between a queue of commands and a listener."""

import gc
import logging
from collections.abc import Callable
from queue import Empty, SimpleQueue
from typing import Any

from mla_moe.serving.messages import Command, Event, Failed, Load, Order
from mla_moe.serving.policy import Policy
from mla_moe.serving.scheduler import Scheduler

Listener = Callable[[list[Event], Load], None]
_IDLE_SECONDS = 1.0  # between empty turns, in which ranks find out that one of them has died

logger = logging.getLogger(__name__)


class Engine:
    def __init__(self, model: Any, policy: Policy) -> None:
        self.model, self.policy = model, policy
        self.scheduler = Scheduler(model, policy)
        self._inbox: SimpleQueue[Command | None] = SimpleQueue()

    def send(self, command: Command) -> None:
        self._inbox.put(command)

    def stop(self) -> None:
        self._inbox.put(None)

    def run(self, listener: Listener) -> None:
        while (commands := self._commands(self.scheduler.is_idle)) is not None:
            try:
                events = self.scheduler.turn(commands)
            except Exception as error:  # out of memory, say
                logger.exception("A pass of the model failed.")
                lost = self.scheduler.unanswered() | {each.id for each in commands if isinstance(each, Order)}
                listener([Failed(order, f"The model failed with {type(error).__name__}.") for order in lost], Load())
            else:
                listener(events, self.scheduler.load())
                continue
            del self.scheduler  # its cache may be half written, and the next one needs the memory
            gc.collect()
            self.scheduler = Scheduler(self.model, self.policy)

    def _commands(self, waits: bool) -> list[Command] | None:
        """All that have come, or None once it should stop."""
        commands: list[Command] = []
        try:
            while (command := self._inbox.get(waits and not commands, _IDLE_SECONDS)) is not None:
                commands.append(command)
        except Empty:
            return commands
        return None
