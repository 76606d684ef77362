"""Assembles a server: the engine on the calling thread, and HTTP on another."""

import asyncio
import socket
import threading
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import uvicorn
from transformers import PreTrainedTokenizerBase

from mla_moe.serving.addresses import api_keys, url_of
from mla_moe.serving.app import Routes
from mla_moe.serving.cache_manager import SLACK
from mla_moe.serving.detokenizer import Vocabulary
from mla_moe.serving.engine import Engine
from mla_moe.serving.engine_client import EngineClient
from mla_moe.serving.input_processor import InputProcessor, RequestLimits
from mla_moe.serving.messages import Event, Stats
from mla_moe.serving.middleware import AdmissionMiddleware
from mla_moe.serving.prefill_client import PrefillClient
from mla_moe.serving.settings import Settings

_GRACE_SECONDS = 300  # for running requests, after SIGTERM


class Server:
    """An engine behind uvicorn.

    Args:
        settings: The server's settings.
        bound: A bound socket, on which this starts to listen.
        engine: The engine, with its model loaded.
        tokenizer: The model's tokenizer.
        fingerprint: The hash that prefill and decode workers compare.
    """

    def __init__(
        self,
        settings: Settings,
        bound: socket.socket,
        engine: Engine,
        tokenizer: PreTrainedTokenizerBase,
        fingerprint: str,
    ) -> None:
        self.engine, self.socket, self.url = engine, bound, url_of(*bound.getsockname()[:2])
        self.names, config, slots = settings.model_names, engine.model.config, engine.config.slots
        self.context = min(settings.max_context or config.max_position_embeddings, slots - SLACK)
        limits = RequestLimits(config.vocab_size, self.context, slots, settings.max_batch, engine.config.runs_prefill)
        keys, urls = api_keys(), settings.prefill_url
        prefill_client = PrefillClient(urls, self.names, fingerprint, next(iter(keys), None)) if urls else None
        self.client, vocab = EngineClient(engine.send, prefill_client), Vocabulary(tokenizer)
        assert engine.config.grammars is not None
        processor = InputProcessor(tokenizer, engine.model.generation_config, limits, engine.config.grammars)
        routes = Routes(self.names, fingerprint, self.client, processor, vocab)
        app, max_body = routes.app(settings.prefill_only), settings.max_body_mib * 2**20
        middleware = AdmissionMiddleware(app, self.client.metrics, keys, max_body, settings.max_requests)
        quiet: dict[str, Any] = {"log_level": "warning", "lifespan": "off", "ws": "none", "interface": "asgi3"}
        self._http = uvicorn.Server(uvicorn.Config(middleware, timeout_graceful_shutdown=_GRACE_SECONDS, **quiet))
        self._loop = asyncio.new_event_loop()
        bound.listen(self._http.config.backlog)

    def run(self) -> None:
        """Serve until `stop` is called or the engine fails."""
        http_thread = threading.Thread(target=self._serve_http, daemon=True)
        http_thread.start()
        try:
            self.engine.run(self._receive)
        finally:
            self._http.should_exit = True
            with suppress(RuntimeError):  # the loop has closed, unless the engine failed
                self._loop.call_soon_threadsafe(self.client.close)
            http_thread.join()

    @property
    def is_stopping(self) -> bool:
        return self._http.should_exit

    def stop(self, at_once: bool = False) -> None:
        """Stop accepting requests. The open ones finish, or with `at_once` they fail."""
        self._http.should_exit = True
        if at_once:
            self.engine.stop()

    def _receive(self, events: Sequence[Event], stats: Stats) -> None:
        with suppress(RuntimeError):  # the last step may outlast the loop
            self._loop.call_soon_threadsafe(self.client.receive, events, stats)

    def _serve_http(self) -> None:
        try:
            with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
                runner.run(self._http.serve([self.socket]))
        finally:
            self.engine.stop()
