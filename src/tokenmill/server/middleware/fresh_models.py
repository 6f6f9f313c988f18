"""Lets a request see the models that were added, replaced or removed on the disk before it came."""

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tokenmill.server.errors import ApiError
from tokenmill.server.paths import HEALTH_PATHS, is_upload_path
from tokenmill.server.registry.base import ModelRegistry

_LISTING_PATHS = ("/v1/models", "/v1/models/", "/api/tags", "/library")


class FreshModels:
    """A scan of the disk is too slow for every request. It is for listings and unknown names."""

    def __init__(self, app: ASGIApp, models: ModelRegistry) -> None:
        self._app = app
        self._models = models

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path, models = scope["path"], self._models
        if path in HEALTH_PATHS or is_upload_path(path):
            await self._app(scope, receive, send)
            return
        if not models.follows_disk:
            await models.notice_changes()
            await self._app(scope, receive, send)
            return
        await (models.rescan() if path in _LISTING_PATHS else models.notice_changes())
        before = set(models.entries)
        received: list[Message] = []
        has_started = False

        async def record() -> Message:
            received.append(await receive())
            return received[-1]

        async def replay() -> Message:
            return received.pop(0) if received else await receive()

        async def watch(message: Message) -> None:
            nonlocal has_started
            has_started = True
            received.clear()
            await send(message)

        try:
            await self._app(dict(scope), record, watch)
        except ApiError as error:
            if error.code != "model_not_found" or has_started:
                raise
            await models.rescan()
            if models.entries.keys() <= before:
                raise
            await self._app(scope, replay, send)
