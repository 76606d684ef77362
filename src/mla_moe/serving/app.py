"""The HTTP routes. A prefill worker has /v1/prefill in place of the two completion routes."""

import asyncio
import hmac
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic import ValidationError
from starlette.exceptions import HTTPException

from mla_moe.serving.detokenizer import Vocabulary
from mla_moe.serving.engine_client import EngineClient, RequestHandle
from mla_moe.serving.errors import ApiError
from mla_moe.serving.formatters import ChatFormatter, CompletionFormatter, Json
from mla_moe.serving.input_processor import InputProcessor
from mla_moe.serving.messages import EngineRequest, KvTransfer
from mla_moe.serving.protocol import Body, ChatBody, CompletionBody, PrefillBody
from mla_moe.serving.response import ResponseBuilder

AnyBody = TypeVar("AnyBody", bound=Body)


async def _as_response(_: Request, error: Any) -> Response:
    if isinstance(error, HTTPException):
        error = ApiError(error.status_code, error.detail)
    return (error if isinstance(error, ApiError) else ApiError(500, "The server failed. See its log.")).response()


class Routes:
    """The handlers of the API.

    Args:
        names: Those of the model and of its adapters, in the API.
        fingerprint: The hash of the model, which a decode worker's requests must match.
        client: Submits requests to the engine.
        processor: Validates and tokenizes bodies.
        vocab: Turns tokens back into text.
    """

    def __init__(
        self, names: list[str], fingerprint: str, client: EngineClient, processor: InputProcessor, vocab: Vocabulary
    ) -> None:
        self.names, self.fingerprint, self.created = names, fingerprint, int(time.time())
        self.client, self.processor, self.vocab = client, processor, vocab
        self._encoder = ThreadPoolExecutor(1)  # so that a long prompt does not hold up the streams

    def app(self, prefill_only: bool) -> FastAPI:
        app = FastAPI(openapi_url=None, exception_handlers=dict.fromkeys((ApiError, HTTPException, 500), _as_response))
        if prefill_only:
            app.post("/v1/prefill")(self.prefill)
        else:
            app.post("/v1/chat/completions")(self.chat)
            app.post("/v1/completions")(self.complete)
        app.get("/v1/models")(self.models)
        app.get("/v1/models/{name:path}")(self.model)
        app.get("/health")(self.health)
        app.get("/metrics")(self.metrics)
        return app

    async def chat(self, request: Request) -> Response:
        body = self._parse(request, ChatBody)
        if body.offered_tools and not self.vocab.parses_tool_calls:
            raise ApiError(
                400, "The model writes tool calls in no known format, and has no response_template.", "tools"
            )
        handle = await self._open(request, self.processor.for_chat, body)
        return await ResponseBuilder(self.client, handle, body, ChatFormatter, self.vocab).response()

    async def complete(self, request: Request) -> Response:
        body = self._parse(request, CompletionBody)
        handle = await self._open(request, self.processor.for_completion, body)
        return await ResponseBuilder(self.client, handle, body, CompletionFormatter, self.vocab).response()

    async def prefill(self, request: Request) -> Response:
        body = self._parse(request, PrefillBody)
        if body.fingerprint != self.fingerprint:
            raise ApiError(409, "This worker has other weights, or another config or adapter.", "fingerprint")
        handle = await self._open(request, self.processor.for_prefill, body)
        transfer = await handle.next()
        assert isinstance(transfer, KvTransfer)
        return Response(transfer.tensors, media_type="application/octet-stream")

    async def models(self) -> Json:
        return {"object": "list", "data": [await self.model(name) for name in self.names]}

    async def model(self, name: str) -> Json:
        self._check_name(name)
        described = {"id": name, "object": "model", "created": self.created, "owned_by": "mla-moe"}
        return described | {"max_model_len": self.processor.limits.context}

    async def health(self) -> Json:
        if self.client.prefill_client is not None and not await self.client.prefill_client.any_healthy():
            raise ApiError(503, "No prefill worker is answering.")
        return {"status": "ok"}

    async def metrics(self) -> Response:
        return Response(generate_latest(self.client.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    def _parse(self, request: Request, kind: type[AnyBody]) -> AnyBody:
        try:
            body = kind.model_validate_json(request.state.body)
        except ValidationError as error:
            raise ApiError.from_validation(error) from None
        body.model = body.model or self.names[0]
        self._check_name(body.model)
        return body

    def _check_name(self, name: str) -> None:
        if name not in self.names:
            known = f"model{'s' * (len(self.names) > 1)} {', '.join(map(repr, self.names))}"
            raise ApiError(404, f"This server has only the {known}.", "model", "model_not_found")

    async def _open(
        self, request: Request, build: Callable[[AnyBody], list[EngineRequest]], body: AnyBody
    ) -> RequestHandle:
        inputs = await asyncio.get_running_loop().run_in_executor(self._encoder, build, body)
        salt = hmac.digest(request.state.key.encode(), body.cache_salt.encode(), "sha256").hex()
        for each in inputs:
            each.cache_salt, each.adapter = salt, self.names.index(str(body.model))
        return request.state.cleanup.enter_context(self.client.open(inputs))
