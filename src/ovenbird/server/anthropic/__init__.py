"""Anthropic's Messages API."""

from ovenbird.server.anthropic.messages import CountTokensRequest, MessagesRequest
from ovenbird.server.anthropic.models import list_models, retrieve_model
from ovenbird.server.dialect import Dialect
from ovenbird.server.errors import ApiError, Overflow
from ovenbird.server.request import Json

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}


def _error_body(error: ApiError) -> Json:
    message = _overflow_message(error) if isinstance(error, Overflow) else str(error)
    kind = _ERROR_TYPES.get(error.status, "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": message}}


def _overflow_message(error: Overflow) -> str:
    """Claude Code knows a full context by these words, and reads from the counts how much it has to compact."""
    if error.tokens is None:
        return f"prompt is too long: {error}"
    return f"prompt is too long: {error.tokens} tokens > {error.context_length} maximum ({error})"


ANTHROPIC = Dialect(
    requests={"/v1/messages": MessagesRequest, "/v1/messages/count_tokens": CountTokensRequest},
    queries={"/v1/models": list_models, "/v1/models/{model:path}": retrieve_model},
    error_body=_error_body,
)
