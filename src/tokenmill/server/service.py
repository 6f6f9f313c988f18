"""What the routes share."""

import time
from dataclasses import dataclass, field, replace

from starlette.requests import Request

from tokenmill.api.async_engine import AsyncEngine
from tokenmill.api.results import Usage
from tokenmill.contracts.errors import BadRequestError
from tokenmill.server.admission import Load
from tokenmill.server.errors import ApiError
from tokenmill.server.request_log import note
from tokenmill.server.responses.store import ResponseStore
from tokenmill.server.settings import ServerSettings


@dataclass(frozen=True)
class ServedModel:
    name: str
    engine: AsyncEngine
    created: int = field(default_factory=lambda: int(time.time()))
    adapter: str | None = None


@dataclass(frozen=True)
class Service:
    models: list[ServedModel]
    settings: ServerSettings
    load: Load
    responses: ResponseStore = field(default_factory=ResponseStore)

    @property
    def offered(self) -> list[ServedModel]:
        """Each adapter counts as a model."""
        adapted = [
            replace(model, name=name, adapter=name)
            for model in self.models
            for name in model.engine.adapters
        ]
        return self.models + adapted

    def model(self, name: object) -> ServedModel:
        if name is None or name == "":
            return self.models[0]
        if not isinstance(name, str):
            raise BadRequestError("model: Input should be a valid string.", "model")
        for model in self.offered:
            if name.removeprefix("HF://") == model.name.removeprefix("HF://"):
                return model
        served = ", ".join(model.name for model in self.offered)
        message = f"The model {name[:200]!r} does not exist. This server has: {served}."
        raise ApiError(404, message, param="model", code="model_not_found")


def service_of(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


def note_usage(request: Request, usage: Usage) -> None:
    note(
        request,
        prompt_tokens=usage.prompt_tokens,
        cached_tokens=usage.prompt_tokens_details.cached_tokens,
        completion_tokens=usage.completion_tokens,
    )
