"""A failed request. Each dialect has its own way to report one."""

import logging

from ovenbird.base.errors import ContextOverflowError, OvenbirdError

log = logging.getLogger(__name__)

CONTEXT_OVERFLOW = "context_length_exceeded"


class ApiError(OvenbirdError):
    """A request's failure. `field` is the one at fault, and `code` a word for programs to branch on."""

    def __init__(self, message: str, *, status: int = 400, field: str | None = None, code: str | None = None) -> None:
        super().__init__(f"{field}: {message}" if field else message, field=field)
        self.cause = message
        self.status = status
        self.code = code

    def against(self, field: str) -> "ApiError":
        return ApiError(self.cause, status=self.status, field=field, code=self.code)

    @classmethod
    def of(cls, error: Exception) -> "ApiError":
        """What to tell the client. An unexpected error may hold private detail, so that goes to the log."""
        if isinstance(error, ApiError):
            return error
        log.error("a request failed", exc_info=error)
        return cls("the server failed; its log has the cause", status=500)


class Overflow(ApiError):
    """A request whose input does not fit in the context. Each dialect says so in words that its clients look for."""

    def __init__(self, error: ContextOverflowError, field: str) -> None:
        super().__init__(str(error), field=field, code=CONTEXT_OVERFLOW)
        self.tokens = error.tokens
        self.context_length = error.context_length
