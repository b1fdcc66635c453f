"""Every refusal has OpenAI's shape, so that its clients raise their usual errors."""

import json
from typing import Any

from fastweights.common.errors import InputError, Unavailable, first_line
from fastweights.common.terminal import warn

Json = dict[str, Any]


class ApiError(Exception):
    """A refusal, with its HTTP status. `code` is for programs, and `param` names the field at fault."""

    def __init__(self, status: int, code: str, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code, self.param = status, code, param

    def body(self) -> Json:
        kind = "invalid_request_error" if self.status < 500 else "server_error"
        kind = "rate_limit_error" if self.status == 429 else kind
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}


def as_api_error(error: BaseException) -> ApiError:
    """What is not the client's fault is printed, and the client learns none of the server's paths."""
    if isinstance(error, ApiError):
        return error
    if isinstance(error, InputError):
        return ApiError(400, "invalid_request", str(error))
    if isinstance(error, Unavailable):
        warn(str(error))
        return ApiError(503, "memory_unavailable", "the memory cannot be read; see the server's output")
    warn(f"an answer failed with {type(error).__name__}: {first_line(error)}")
    return ApiError(500, "internal_error", "the answer failed; see the server's output")


def event(content: Json) -> bytes:
    """One event of a stream. Once a stream has begun, an error too can only be one of these."""
    return f"data: {json.dumps(content)}\n\n".encode()
