"""The blocking client."""

from collections.abc import Iterator, Sequence

import httpx
from typing_extensions import Self, Unpack

from tokenmill.api.openai.schema import RequestOptions
from tokenmill.client import calls
from tokenmill.client.calls import Answer, Call, Deployable
from tokenmill.server.llm_inference.schema import PredictionResult
from tokenmill.server.registry.status import ModelStatus, Status


class Client:
    """A client whose failures raise ServerError.

    `deploy`, `stop` and `logs` need the admin key.
    """

    def __init__(
        self, url: str = calls.USUAL_URL, api_key: str | None = None, *, timeout: float | None = 900
    ) -> None:
        """`timeout` is the longest silence, in seconds."""
        self._keys = calls.Keys(api_key)
        self._http = httpx.Client(**calls.connection(url, timeout))

    def status(self) -> Status:
        return self._send(calls.status())

    def deploy(self, source: Deployable) -> list[ModelStatus]:
        """Add or replace the models of a file, a folder or an entry, and wait for them."""
        return [self._send(call) for call in calls.deploy(source)]

    def stop(self, name: str) -> None:
        self._send(calls.stop(name))

    def logs(self, name: str, lines: int = 100) -> str:
        return self._send(calls.logs(name, lines))

    def predict(
        self,
        name: str,
        prompts: str | Sequence[str],
        *,
        app: str = "default",
        raw: bool = False,
        **sampling: Unpack[RequestOptions],
    ) -> list[PredictionResult]:
        """A result for each prompt, which is formatted for the model unless it is `raw`."""
        return self._send(calls.predict(name, prompts, app, raw, sampling))

    def stream(
        self,
        name: str,
        prompt: str,
        *,
        app: str = "default",
        raw: bool = False,
        **sampling: Unpack[RequestOptions],
    ) -> Iterator[str]:
        call = calls.stream(name, prompt, app, raw, sampling)
        headers = self._keys.headers_for(call)
        with (
            calls.reaching(self._http.base_url),
            self._http.stream(call.method, call.path, json=call.body, headers=headers) as response,
        ):
            if not response.is_success:
                response.read()
            yield from calls.check(response).iter_text()

    def close(self) -> None:
        self._http.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _send(self, call: Call[Answer]) -> Answer:
        headers = self._keys.headers_for(call)
        with calls.reaching(self._http.base_url):
            response = self._http.request(call.method, call.path, json=call.body, headers=headers)
        return call.answer_in(response)
