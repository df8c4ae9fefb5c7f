"""All the dialects, and which of them a request is in."""

from collections.abc import Container

from ovenbird.server.anthropic import ANTHROPIC
from ovenbird.server.dialect import Dialect
from ovenbird.server.llama import LLAMA
from ovenbird.server.ollama import OLLAMA
from ovenbird.server.openai import OPENAI

DIALECTS = (OPENAI, ANTHROPIC, OLLAMA, LLAMA)
JSON_ROUTES = {path: kind for dialect in DIALECTS for path, kind in dialect.requests.items()}
FORM_ROUTES = {path: kind for dialect in DIALECTS for path, kind in dialect.forms.items()}


def dialect_of(path: str, headers: Container[str]) -> Dialect:
    """Any path has one, so that even a wrong one is refused in its client's own terms."""
    if path.startswith("/api/"):
        return OLLAMA
    if path.startswith("/v1/messages") or (path.startswith("/v1/models") and "anthropic-version" in headers):
        return ANTHROPIC
    return LLAMA if path in LLAMA.requests or path in LLAMA.queries else OPENAI
