"""A failed request, as OpenAI reports one."""

import logging
from typing import Any

from ovenbird.base.errors import OvenbirdError

log = logging.getLogger(__name__)
_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class ApiError(OvenbirdError):
    """`param` is the request's field that is at fault, and `code` a word for programs to branch on."""

    def __init__(self, message: str, *, status: int = 400, param: str | None = None, code: str | None = None) -> None:
        super().__init__(f"{param}: {message}" if param else message)
        self.status, self.param, self.code = status, param, code

    @classmethod
    def of(cls, error: Exception) -> "ApiError":
        """What to tell the client. An unexpected error may hold private detail, so that goes to the log."""
        if isinstance(error, ApiError):
            return error
        log.error("a request failed", exc_info=error)
        return cls("the server failed; its log has the cause", status=500)

    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else _TYPES.get(self.status, "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}
