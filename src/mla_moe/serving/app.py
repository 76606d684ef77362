"""The routes. A prefill worker has /v1/prefill in place of the two that generate."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic import ValidationError
from starlette.exceptions import HTTPException

from mla_moe.serving.answers import Answer
from mla_moe.serving.errors import ApiError
from mla_moe.serving.messages import Handover, Order
from mla_moe.serving.orders import Orders
from mla_moe.serving.protocol import Body, ChatBody, CompletionBody, PrefillBody
from mla_moe.serving.replies import ChatReply, CompletionReply, Json
from mla_moe.serving.service import Exchange, Service
from mla_moe.serving.text import Vocabulary

AnyBody = TypeVar("AnyBody", bound=Body)


async def _as_response(_: Request, error: Any) -> Response:
    if isinstance(error, HTTPException):
        error = ApiError(error.status_code, error.detail)
    return (error if isinstance(error, ApiError) else ApiError(500, "The server failed. See its log.")).response()


class Routes:
    def __init__(self, name: str, fingerprint: str, service: Service, orders: Orders, words: Vocabulary) -> None:
        self.name, self.fingerprint, self.service, self.orders, self.words = name, fingerprint, service, orders, words
        self.created = int(time.time())
        self._encoder = ThreadPoolExecutor(1)  # so that a long prompt does not hold up the streams

    def app(self, only_prefills: bool) -> FastAPI:
        app = FastAPI(openapi_url=None, exception_handlers=dict.fromkeys((ApiError, HTTPException, 500), _as_response))
        if only_prefills:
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
        if body.offered_tools and not self.words.reads_tool_calls:
            raise ApiError(400, "The model's tokenizer has no response_template that reads tool calls.", "tools")
        exchange = await self._open(request, self.orders.for_chat, body)
        answer = Answer(self.service, exchange, body, lambda index, order: ChatReply(index, order, body, self.words))
        return await answer.response()

    async def complete(self, request: Request) -> Response:
        body = self._parse(request, CompletionBody)
        exchange = await self._open(request, self.orders.for_completion, body)
        answer = Answer(self.service, exchange, body, lambda at, order: CompletionReply(at, order, body, self.words))
        return await answer.response()

    async def prefill(self, request: Request) -> Response:
        body = self._parse(request, PrefillBody)
        if body.fingerprint != self.fingerprint:
            raise ApiError(409, "This worker has other weights, or another config or adapter.", "fingerprint")
        exchange = await self._open(request, self.orders.for_prefill, body)
        handover = await exchange.next()
        assert isinstance(handover, Handover)
        return Response(handover.tensors, media_type="application/octet-stream")

    async def models(self) -> Json:
        return {"object": "list", "data": [await self.model(self.name)]}

    async def model(self, name: str) -> Json:
        self._check_name(name)
        described = {"id": name, "object": "model", "created": self.created, "owned_by": "mla-moe"}
        return described | {"max_model_len": self.orders.limits.context}

    async def health(self) -> Json:
        if self.service.prefillers is not None and not await self.service.prefillers.are_up():
            raise ApiError(503, "No prefill worker is answering.")
        return {"status": "ok"}

    async def metrics(self) -> Response:
        return Response(generate_latest(self.service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    def _parse(self, request: Request, kind: type[AnyBody]) -> AnyBody:
        try:
            body = kind.model_validate_json(request.state.body)
        except ValidationError as error:
            raise ApiError.from_validation(error) from None
        body.model = body.model or self.name
        self._check_name(body.model)
        return body

    def _check_name(self, name: str) -> None:
        if name != self.name:
            raise ApiError(404, f"This server has only the model {self.name!r}.", "model", "model_not_found")

    async def _open(self, request: Request, encode: Callable[[AnyBody], list[Order]], body: AnyBody) -> Exchange:
        orders = await asyncio.get_running_loop().run_in_executor(self._encoder, encode, body)
        return request.state.cleanup.enter_context(self.service.open(orders))
