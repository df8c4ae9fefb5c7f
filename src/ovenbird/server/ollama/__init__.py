"""Ollama's API."""

from ovenbird.server.dialect import Dialect
from ovenbird.server.ollama.chat import OllamaChatRequest
from ovenbird.server.ollama.embed import OllamaEmbeddingsRequest, OllamaEmbedRequest
from ovenbird.server.ollama.generate import OllamaGenerateRequest
from ovenbird.server.ollama.models import ShowRequest, StoreRequest, list_loaded, list_models, version

OLLAMA = Dialect(
    requests={
        "/api/chat": OllamaChatRequest,
        "/api/generate": OllamaGenerateRequest,
        "/api/embed": OllamaEmbedRequest,
        "/api/embeddings": OllamaEmbeddingsRequest,
        "/api/show": ShowRequest,
        **{f"/api/{change}": StoreRequest for change in ("pull", "push", "create", "copy")},
    },
    queries={"/api/tags": list_models, "/api/ps": list_loaded, "/api/version": version},
    error_body=lambda error: {"error": str(error)},
    framing="ndjson",
)
