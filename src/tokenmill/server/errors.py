"""Every failure as a status, and a body in the shape that the route's clients know."""

import json
import logging
from collections.abc import Mapping
from typing import Any

from starlette.exceptions import HTTPException
from starlette.responses import Response
from starlette.types import Scope

from tokenmill.contracts.errors import (
    BadRequestError,
    ClusterError,
    ConfigError,
    ConstraintError,
    ContextLengthError,
    EngineClosedError,
    EngineDeadError,
    GenerationError,
    TokenmillError,
    TransferError,
)
from tokenmill.server.paths import dialect_of, is_admin_path

logger = logging.getLogger(__name__)

RETRY_SOON = {"Retry-After": "1"}
_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_ANTHROPIC_TYPES = _TYPES | {
    404: "not_found_error",
    413: "request_too_large",
    503: "overloaded_error",
}


class ApiError(Exception):
    def __init__(
        self,
        status: int,
        message: str,
        *,
        param: str | None = None,
        code: str | None = None,
        headers: Mapping[str, str] | None = None,
        admin_message: str | None = None,
    ) -> None:
        """`admin_message` is for the log and the admin routes, so it may name paths."""
        super().__init__(message)
        self.status = status
        self.param = param
        self.code = code
        self.headers = headers
        self.admin_message = admin_message

    def body(self) -> dict[str, Any]:
        usual = "server_error" if self.status >= 500 else "invalid_request_error"
        kind = _TYPES.get(self.status, usual)
        fields = {"message": str(self), "type": kind, "param": self.param, "code": self.code}
        return {"error": fields}

    def anthropic_body(self) -> dict[str, Any]:
        usual = "api_error" if self.status >= 500 else "invalid_request_error"
        message, cause = str(self), self.__cause__
        if isinstance(cause, ContextLengthError):  # Its clients look for these words.
            counts = f"{cause.prompt_tokens} tokens > {cause.context_window - 1} maximum"
            message = f"prompt is too long: {counts}. {message}"
        kind = _ANTHROPIC_TYPES.get(self.status, usual)
        return {"type": "error", "error": {"type": kind, "message": message}}

    def ollama_body(self) -> dict[str, Any]:
        return {"error": str(self)}

    def response(self, scope: Scope) -> Response:
        if self.admin_message is not None and is_admin_path(scope["path"]):
            shown = ApiError(self.status, self.admin_message, code=self.code, headers=self.headers)
            return shown.response(scope)
        bodies = {"openai": self.body, "anthropic": self.anthropic_body, "ollama": self.ollama_body}
        body = bodies[dialect_of(scope["path"])]()
        return Response(json.dumps(body), self.status, self.headers, "application/json")


def shutting_down() -> ApiError:
    return ApiError(503, "The server is shutting down.", code="shutting_down", headers=RETRY_SOON)


def load_failure_notice(name: str) -> str:
    return f"{name} cannot be loaded. The server's log has the cause."


def load_failed(name: str, error: Exception) -> ApiError:
    notice = detail = load_failure_notice(name)
    if isinstance(error, TokenmillError | OSError):
        detail = f"{name} cannot be loaded: {error}"
    else:
        logger.error("Loading %s met an unexpected fault.", name, exc_info=error)
    failure = ApiError(503, notice, code="model_load_failed", admin_message=detail)
    failure.__cause__ = error
    return failure


def as_api_error(error: Exception) -> ApiError:
    match error:
        case ApiError():
            return error
        case HTTPException():
            return ApiError(error.status_code, f"{error.detail}.", headers=error.headers)
        case ContextLengthError():
            failure = ApiError(400, str(error), param=error.param, code="context_length_exceeded")
            failure.__cause__ = error
            return failure
        case BadRequestError():
            return ApiError(400, str(error), param=error.param)
        case ClusterError() | ConfigError():
            return ApiError(409, str(error), code="cannot_deploy")
        case ConstraintError():
            return ApiError(400, str(error), code="constraint_failed")
        case GenerationError():
            return ApiError(500, str(error), code="generation_failed")
        case TransferError():
            return ApiError(502, str(error), code="transfer_failed")
        case EngineClosedError():
            return shutting_down()
        case EngineDeadError():
            message = "The engine has failed. The server's log has the cause."
            return ApiError(503, message, code="engine_failed", headers=RETRY_SOON)
    logger.error("A request met an unexpected fault.", exc_info=error)
    return ApiError(500, "The server met an unexpected fault. Its log has the cause.")
