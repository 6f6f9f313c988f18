"""The client for asyncio."""

from collections.abc import AsyncIterator, Sequence

import httpx
from typing_extensions import Self, Unpack

from tokenmill.api.openai.schema import RequestOptions
from tokenmill.client import calls
from tokenmill.client.calls import Answer, Call, Deployable
from tokenmill.server.llm_inference.schema import PredictionResult
from tokenmill.server.registry.status import ModelStatus, Status


class AsyncClient:
    """`Client`'s methods as coroutines."""

    def __init__(
        self, url: str = calls.USUAL_URL, api_key: str | None = None, *, timeout: float | None = 900
    ) -> None:
        self._keys = calls.Keys(api_key)
        self._http = httpx.AsyncClient(**calls.connection(url, timeout))

    async def status(self) -> Status:
        return await self._send(calls.status())

    async def deploy(self, source: Deployable) -> list[ModelStatus]:
        return [await self._send(call) for call in calls.deploy(source)]

    async def stop(self, name: str) -> None:
        await self._send(calls.stop(name))

    async def logs(self, name: str, lines: int = 100) -> str:
        return await self._send(calls.logs(name, lines))

    async def predict(
        self,
        name: str,
        prompts: str | Sequence[str],
        *,
        app: str = "default",
        raw: bool = False,
        **sampling: Unpack[RequestOptions],
    ) -> list[PredictionResult]:
        return await self._send(calls.predict(name, prompts, app, raw, sampling))

    async def stream(
        self,
        name: str,
        prompt: str,
        *,
        app: str = "default",
        raw: bool = False,
        **sampling: Unpack[RequestOptions],
    ) -> AsyncIterator[str]:
        call = calls.stream(name, prompt, app, raw, sampling)
        headers = self._keys.headers_for(call)
        with calls.reaching(self._http.base_url):
            async with self._http.stream(
                call.method, call.path, json=call.body, headers=headers
            ) as response:
                if not response.is_success:
                    await response.aread()
                async for text in calls.check(response).aiter_text():
                    yield text

    async def close(self) -> None:
        await self._http.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def _send(self, call: Call[Answer]) -> Answer:
        headers = self._keys.headers_for(call)
        with calls.reaching(self._http.base_url):
            response = await self._http.request(
                call.method, call.path, json=call.body, headers=headers
            )
        return call.answer_in(response)
