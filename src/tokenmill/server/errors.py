"""Every failure as a status, and a body in the shape that the route's clients know."""

import json
import logging
from collections.abc import Mapping
from typing import Any

from starlette.exceptions import HTTPException
from starlette.responses import Response
from starlette.types import Scope

from tokenmill.contracts.errors import BadRequestError, ContextLengthError, TokenmillError
from tokenmill.server.paths import dialect_of, is_admin_path
from tokenmill.system.out_of_memory import is_out_of_memory, out_of_memory_message, plain_message
from tokenmill.system.storage import NO_ROOM_ERRORS

logger = logging.getLogger(__name__)

SEES_CAUSES = "tokenmill.sees_causes"
"""The key in the scope of a request that gets an error's `admin_message` on every route."""
RETRY_SOON = {"Retry-After": "1"}
# By an error's code: the status, and the code that clients see. These messages are fit to show.
_STATUSES = {
    "invalid_request": (400, None),
    "context_length_exceeded": (400, "context_length_exceeded"),
    "constraint_failed": (400, "constraint_failed"),
    "invalid_config": (409, "cannot_deploy"),
    "cannot_deploy": (409, "cannot_deploy"),
    "generation_failed": (500, "generation_failed"),
    "transfer_failed": (502, "transfer_failed"),
}
_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_LLAMA_CPP_TYPES = _TYPES | {404: "not_found_error", 503: "unavailable_error"}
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

    def response(self, scope: Scope) -> Response:
        if self.admin_message is not None and (
            is_admin_path(scope["path"]) or SEES_CAUSES in scope
        ):
            shown = ApiError(self.status, self.admin_message, code=self.code, headers=self.headers)
            return shown.response(scope)
        body = _BODIES[dialect_of(scope["path"])](self)
        return Response(json.dumps(body), self.status, self.headers, "application/json")


def openai_body(error: ApiError) -> dict[str, Any]:
    usual = "server_error" if error.status >= 500 else "invalid_request_error"
    kind = _TYPES.get(error.status, usual)
    fields = {"message": str(error), "type": kind, "param": error.param, "code": error.code}
    return {"error": fields}


def anthropic_body(error: ApiError) -> dict[str, Any]:
    usual = "api_error" if error.status >= 500 else "invalid_request_error"
    message, cause = str(error), error.__cause__
    if isinstance(cause, ContextLengthError):  # Its clients look for these words.
        counts = f"{cause.prompt_tokens} tokens > {cause.context_window - 1} maximum"
        message = f"prompt is too long: {counts}. {message}"
    kind = _ANTHROPIC_TYPES.get(error.status, usual)
    return {"type": "error", "error": {"type": kind, "message": message}}


def ollama_body(error: ApiError) -> dict[str, Any]:
    if error.code == "model_not_found":  # Its clients look for these words.
        return {"error": f"model not found: {error}"}
    return {"error": str(error)}


def llama_cpp_body(error: ApiError) -> dict[str, Any]:
    usual = "server_error" if error.status >= 500 else "invalid_request_error"
    kind, cause = _LLAMA_CPP_TYPES.get(error.status, usual), error.__cause__
    fields = {"code": error.status, "message": str(error), "type": kind}
    if isinstance(cause, ContextLengthError):
        counts = {"n_prompt_tokens": cause.prompt_tokens, "n_ctx": cause.context_window}
        fields |= {"type": "exceed_context_size_error", **counts}
    return {"error": fields}


# Here, and not in the dialects' packages, since the middleware answers in these shapes too.
_BODIES = {
    "openai": openai_body,
    "anthropic": anthropic_body,
    "ollama": ollama_body,
    "llama_cpp": llama_cpp_body,
}


def shutting_down() -> ApiError:
    return ApiError(503, "The server is shutting down.", code="shutting_down", headers=RETRY_SOON)


def load_failure_notice(name: str) -> str:
    return f"{name} cannot be loaded. The server's log has the cause."


def load_failed(name: str, error: Exception) -> ApiError:
    notice = detail = load_failure_notice(name)
    if cause := plain_message(error, TokenmillError, OSError):
        detail = f"{name} cannot be loaded: {cause}"
    else:
        logger.error("Loading %s met an unexpected fault.", name, exc_info=error)
    failure = ApiError(503, notice, code="model_load_failed", admin_message=detail)
    failure.__cause__ = error
    return failure


def as_api_error(error: Exception) -> ApiError:
    """What the caller is told. It drops the traceback, which would keep the request in memory.

    A task holds its error, and the error's frames hold the task, until the collector finds them.
    """
    failure = _for_the_caller(error)
    error.__traceback__ = error.__context__ = None
    return failure


def _for_the_caller(error: Exception) -> ApiError:
    match error:
        case ApiError():
            return error
        case HTTPException():
            return ApiError(error.status_code, f"{error.detail}.", headers=error.headers)
        case TokenmillError(code="engine_closed"):
            return shutting_down()
        case TokenmillError(code="engine_failed"):
            message = "The engine has failed. The server's log has the cause."
            return ApiError(503, message, code=error.code, headers=RETRY_SOON)
        case _ if is_out_of_memory(error):
            logger.error("A request failed. %s", out_of_memory_message())
            message = "The server does not have enough memory for this request."
            return ApiError(503, message, code="out_of_memory", headers=RETRY_SOON)
        case OSError() if error.errno in NO_ROOM_ERRORS:
            logger.error("A request failed, since a disk is full: %s", error)
            return ApiError(507, "The server's disk is full.", code="disk_full")
        case TokenmillError() if error.code in _STATUSES:
            status, code = _STATUSES[error.code]
            param = error.param if isinstance(error, BadRequestError) else None
            failure = ApiError(status, str(error), param=param, code=code)
            failure.__cause__ = error
            return failure
    logger.error("A request met an unexpected fault.", exc_info=error)
    return ApiError(500, "The server met an unexpected fault. Its log has the cause.")
