"""Errors as OpenAI reports them."""

from ovenbird.server.errors import ApiError, Overflow
from ovenbird.server.request import Json

_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


def error_body(error: ApiError) -> Json:
    kind = "server_error" if error.status >= 500 else _ERROR_TYPES.get(error.status, "invalid_request_error")
    return {"error": {"message": error_message(error), "type": kind, "param": error.field, "code": error.code}}


def error_message(error: ApiError) -> str:
    """Many clients, such as LiteLLM, know a full context by one of these two phrases, and not by the code."""
    if not isinstance(error, Overflow):
        return str(error)
    limit = f"{error.context_length} tokens" if error.context_length else "too short"
    return f"{error}. This model's maximum context length is {limit}, and your input exceeds the context window."
