"""Puts the parts together: the engine on the calling thread, and HTTP on another."""

import asyncio
import socket
import threading
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import uvicorn
from transformers import PreTrainedTokenizerBase

from mla_moe.serving.addresses import api_key, url_of
from mla_moe.serving.app import Routes
from mla_moe.serving.engine import Engine
from mla_moe.serving.gate import Gate
from mla_moe.serving.memory import SLACK
from mla_moe.serving.messages import Event, Load
from mla_moe.serving.orders import Limits, Orders
from mla_moe.serving.prefillers import Prefillers
from mla_moe.serving.service import Service
from mla_moe.serving.settings import Settings
from mla_moe.serving.text import Vocabulary

_GRACE_SECONDS = 300  # for running requests, after SIGTERM


class Server:
    def __init__(
        self,
        settings: Settings,
        bound: socket.socket,
        engine: Engine,
        tokenizer: PreTrainedTokenizerBase,
        fingerprint: str,
    ) -> None:
        self.engine, self.socket, self.url = engine, bound, url_of(*bound.getsockname()[:2])
        self.name, config, slots = settings.name or settings.model, engine.model.config, engine.policy.slots
        self.context = min(settings.max_context or config.max_position_embeddings, slots - SLACK)
        limits = Limits(config.vocab_size, self.context, slots, settings.max_batch)
        prefillers = (
            Prefillers(settings.prefill_url, self.name, fingerprint, api_key()) if settings.prefill_url else None
        )
        self.service, words = Service(engine.send, prefillers), Vocabulary(tokenizer)
        orders = Orders(tokenizer, engine.model.generation_config, limits)
        routes = Routes(self.name, fingerprint, self.service, orders, words)
        app, max_body = routes.app(settings.prefill_only), settings.max_body_mib * 2**20
        gate = Gate(app, self.service.metrics, api_key(), max_body, settings.max_requests)
        quiet: dict[str, Any] = {"log_level": "warning", "lifespan": "off", "ws": "none", "interface": "asgi3"}
        self._http = uvicorn.Server(uvicorn.Config(gate, timeout_graceful_shutdown=_GRACE_SECONDS, **quiet))
        self._loop = asyncio.new_event_loop()
        bound.listen(self._http.config.backlog)

    def run(self) -> None:
        """Until `stop`, or until the engine fails."""
        answering = threading.Thread(target=self._answer, daemon=True)
        answering.start()
        try:
            self.engine.run(self._receive)
        finally:
            self._http.should_exit = True
            with suppress(RuntimeError):  # the loop has closed, unless the engine failed
                self._loop.call_soon_threadsafe(self.service.close)
            answering.join()

    @property
    def is_stopping(self) -> bool:
        return self._http.should_exit

    def stop(self, at_once: bool = False) -> None:
        """Take no more requests. The open ones finish, or fail `at_once`."""
        self._http.should_exit = True
        if at_once:
            self.engine.stop()

    def _receive(self, events: Sequence[Event], load: Load) -> None:
        with suppress(RuntimeError):  # the last turn may outlast the loop
            self._loop.call_soon_threadsafe(self.service.receive, events, load)

    def _answer(self) -> None:
        try:
            with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
                runner.run(self._http.serve([self.socket]))
        finally:
            self.engine.stop()
