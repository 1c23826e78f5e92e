"""Errors in the shape that OpenAI's clients expect."""

import logging
import traceback
from typing import Any

from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse

from conftuner_trl.errors import ConfTunerError
from conftuner_trl.traffic.serving.served import UpstreamError

logger = logging.getLogger(__name__)
_TYPES = {401: "authentication_error", 429: "rate_limit_error"}
_HEADERS = {408: {"Connection": "close"}, 429: {"Retry-After": "1"}}


class ApiError(Exception):
    """A request that fails with an HTTP `status`. `param` names the field at fault."""

    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code

    @classmethod
    def of(cls, error: Exception) -> "ApiError":
        """What to tell the client. An unexpected error is logged without its message, which may quote a prompt."""
        if isinstance(error, ApiError):
            return error
        if isinstance(error, HTTPException):
            return cls(error.status_code, error.detail)
        if isinstance(error, ConfTunerError):
            return cls(error.status if isinstance(error, UpstreamError) else 400, str(error))
        where = "".join(traceback.format_tb(error.__traceback__))
        logger.error(f"A request failed with {type(error).__name__}:\n{where}")
        return cls(500, f"The server failed with {type(error).__name__}.")

    def body(self) -> dict[str, Any]:
        """The error as JSON values."""
        kind = _TYPES.get(self.status, "invalid_request_error" if self.status < 500 else "server_error")
        message = str(self).encode(errors="replace").decode()
        return {"error": {"message": message, "type": kind, "param": self.param, "code": self.code}}

    def response(self) -> JSONResponse:
        """The error as a response."""
        return JSONResponse(self.body(), self.status, _HEADERS.get(self.status))
