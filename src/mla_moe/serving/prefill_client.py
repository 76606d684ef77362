"""A decode worker's HTTP client of its prefill workers. It sends token ids as JSON, and gets the KV cache back."""

import asyncio
import logging
from collections.abc import Sequence
from contextlib import suppress

import httpx2

from mla_moe.serving.errors import ApiError
from mla_moe.serving.messages import EngineRequest

TIMEOUT_SECONDS = 5.0  # seconds, for a connection or a health check
_CHECK_EVERY = 1.0
_REFUSALS = {401: "has another key", 404: "has another name", 409: "has other weights, or another config or adapter"}

logger = logging.getLogger(__name__)


class PrefillClient:
    """Balances prefills over the workers, and fails over between them.

    Args:
        urls: The prefill workers' base URLs.
        names: Those of the model and its adapters, which a worker must share.
        fingerprint: The hash of the model, which a worker must share.
        key: The API key, if there is one.
    """

    def __init__(self, urls: Sequence[str], names: Sequence[str], fingerprint: str, key: str | None) -> None:
        self.names, self.fingerprint = names, fingerprint
        self.in_flight = dict.fromkeys((url.rstrip("/") for url in urls), 0)
        self.client = httpx2.AsyncClient(
            headers={"Authorization": f"Bearer {key}"} if key else {},
            timeout=httpx2.Timeout(None, connect=TIMEOUT_SECONDS),
            # A kept connection may have died with its worker.
            limits=httpx2.Limits(max_connections=None, max_keepalive_connections=0),
            trust_env=False,  # no proxy should see the key
        )

    async def fetch(self, request: EngineRequest, start: int) -> bytes:
        """The KV cache of the prompt from token `start` on, from the least busy healthy worker with this model."""
        failure = ApiError(503, "No prefill worker is answering.")
        identity = {"model": self.names[request.adapter], "fingerprint": self.fingerprint}
        body = identity | {"prompt": request.prompt, "start": start, "cache_salt": request.cache_salt}
        for url in sorted(self.in_flight, key=self.in_flight.__getitem__):
            try:
                response = await self._post(url, body)
            except httpx2.HTTPError as error:
                logger.warning("The prefill worker at %s did not answer: %r", url, error)
                continue
            if response.is_success:
                return response.content
            logger.warning("The prefill worker at %s answered %d: %.500s", url, response.status_code, response.text)
            if response.is_client_error and response.status_code != 429:
                reason = _REFUSALS.get(response.status_code, f"refused with status {response.status_code}")
                failure = ApiError(502, f"The prefill worker {reason}. See the server's log.")
        raise failure

    async def any_healthy(self) -> bool:
        checks = await asyncio.gather(*map(self._check_health, self.in_flight), return_exceptions=True)
        return any(failure is None for failure in checks)

    async def _post(self, url: str, body: object) -> httpx2.Response:
        """A long prefill has no time limit. Instead, the worker must keep passing its health check meanwhile."""
        self.in_flight[url] += 1
        posting = asyncio.create_task(self.client.post(f"{url}/v1/prefill", json=body))
        try:
            while not (await asyncio.wait([posting], timeout=_CHECK_EVERY))[0]:
                with suppress(httpx2.ConnectError):  # one that is shutting down takes no new connections
                    await self._check_health(url)
            return posting.result()
        finally:
            posting.cancel()
            self.in_flight[url] -= 1

    async def _check_health(self, url: str) -> None:
        (await self.client.get(f"{url}/health", timeout=TIMEOUT_SECONDS)).raise_for_status()
