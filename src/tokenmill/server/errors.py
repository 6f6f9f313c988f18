"""Every failure as a status and a body in OpenAI's error shape."""

import json
import logging
from collections.abc import Mapping
from typing import Any

from starlette.exceptions import HTTPException
from starlette.responses import Response

from tokenmill.contracts.errors import (
    BadRequestError,
    ConstraintError,
    ContextLengthError,
    EngineClosedError,
    EngineDeadError,
    GenerationError,
)

logger = logging.getLogger(__name__)

RETRY_SOON = {"Retry-After": "1"}
_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class ApiError(Exception):
    def __init__(
        self,
        status: int,
        message: str,
        *,
        param: str | None = None,
        code: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.status = status
        self.param = param
        self.code = code
        self.headers = headers

    def body(self) -> dict[str, Any]:
        usual = "server_error" if self.status >= 500 else "invalid_request_error"
        kind = _TYPES.get(self.status, usual)
        fields = {"message": str(self), "type": kind, "param": self.param, "code": self.code}
        return {"error": fields}

    def response(self) -> Response:
        return Response(json.dumps(self.body()), self.status, self.headers, "application/json")


def shutting_down() -> ApiError:
    return ApiError(503, "The server is shutting down.", code="shutting_down", headers=RETRY_SOON)


def aborted() -> ApiError:
    """OpenAI's clients know no such finish reason, and would take the reply for whole."""
    return ApiError(503, "The request was aborted by a reset of the engine.", code="aborted")


def as_api_error(error: Exception) -> ApiError:
    match error:
        case ApiError():
            return error
        case HTTPException():
            return ApiError(error.status_code, f"{error.detail}.", headers=error.headers)
        case ContextLengthError():
            return ApiError(400, str(error), param=error.param, code="context_length_exceeded")
        case BadRequestError():
            return ApiError(400, str(error), param=error.param)
        case ConstraintError():
            return ApiError(400, str(error), code="constraint_failed")
        case GenerationError():
            return ApiError(500, str(error), code="generation_failed")
        case EngineClosedError():
            return shutting_down()
        case EngineDeadError():
            message = "The engine has failed. The server's log has the cause."
            return ApiError(503, message, code="engine_failed", headers=RETRY_SOON)
    logger.error("A request met an unexpected fault.", exc_info=error)
    return ApiError(500, "The server met an unexpected fault. Its log has the cause.")
