"""Ollama's API."""

from ovenbird.server.dialect import Dialect
from ovenbird.server.errors import ApiError, Overflow
from ovenbird.server.ollama.chat import OllamaChatRequest
from ovenbird.server.ollama.embed import OllamaEmbeddingsRequest, OllamaEmbedRequest
from ovenbird.server.ollama.generate import OllamaGenerateRequest
from ovenbird.server.ollama.manage import CopyRequest, CreateRequest, DeleteRequest, PullRequest, PushRequest
from ovenbird.server.ollama.models import ShowRequest, list_loaded, list_models, version
from ovenbird.server.request import Json


def _error_body(error: ApiError) -> Json:
    """Ollama's errors have no code, so its clients know a full context by its words."""
    ending = " (the input length exceeds the context length)" if isinstance(error, Overflow) else ""
    return {"error": f"{error}{ending}"}


OLLAMA = Dialect(
    requests={
        "/api/chat": OllamaChatRequest,
        "/api/generate": OllamaGenerateRequest,
        "/api/embed": OllamaEmbedRequest,
        "/api/embeddings": OllamaEmbeddingsRequest,
        "/api/show": ShowRequest,
        "/api/pull": PullRequest,
        "/api/push": PushRequest,
        "/api/create": CreateRequest,
        "/api/copy": CopyRequest,
        "/api/delete": DeleteRequest,
    },
    queries={"/api/tags": list_models, "/api/ps": list_loaded, "/api/version": version},
    error_body=_error_body,
    framing="ndjson",
)
