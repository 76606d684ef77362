"""A decode worker's way to its prefill workers. Token ids go out as JSON, and the cache comes back as safetensors."""

import asyncio
import logging
from collections.abc import Sequence
from contextlib import suppress

import httpx2

from mla_moe.serving.errors import ApiError

PATIENCE = 5.0  # seconds, for a connection or a health check
_CHECK_EVERY = 1.0
_REFUSALS = {401: "has another key", 404: "has another name", 409: "has other weights, or another config or adapter"}

logger = logging.getLogger(__name__)


class Prefillers:
    def __init__(self, urls: Sequence[str], model: str, fingerprint: str, key: str | None) -> None:
        self.identity = {"model": model, "fingerprint": fingerprint}
        self.busy = dict.fromkeys((url.rstrip("/") for url in urls), 0)
        self.client = httpx2.AsyncClient(
            headers={"Authorization": f"Bearer {key}"} if key else {},
            timeout=httpx2.Timeout(None, connect=PATIENCE),
            # A kept connection may have died with its worker.
            limits=httpx2.Limits(max_connections=None, max_keepalive_connections=0),
            trust_env=False,  # no proxy should see the key
        )

    async def fetch(self, prompt: list[int], start: int) -> bytes:
        """From the least busy worker that answers, and that has the same model."""
        failure = ApiError(503, "No prefill worker is answering.")
        for url in sorted(self.busy, key=self.busy.__getitem__):
            try:
                response = await self._ask(url, self.identity | {"prompt": prompt, "start": start})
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

    async def are_up(self) -> bool:
        checks = await asyncio.gather(*map(self._check, self.busy), return_exceptions=True)
        return any(failure is None for failure in checks)

    async def _ask(self, url: str, body: object) -> httpx2.Response:
        """A long prompt takes long. So in place of a time limit, the worker must keep passing its health check."""
        self.busy[url] += 1
        asking = asyncio.create_task(self.client.post(f"{url}/v1/prefill", json=body))
        try:
            while not (await asyncio.wait([asking], timeout=_CHECK_EVERY))[0]:
                with suppress(httpx2.ConnectError):  # one that is shutting down takes no new connections
                    await self._check(url)
            return asking.result()
        finally:
            asking.cancel()
            self.busy[url] -= 1

    async def _check(self, url: str) -> None:
        (await self.client.get(f"{url}/health", timeout=PATIENCE)).raise_for_status()
