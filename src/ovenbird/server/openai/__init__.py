"""OpenAI's API. One file for each route has the request's schema, and how it is answered."""

from ovenbird.server.dialect import Dialect
from ovenbird.server.openai.audio import TranscriptionRequest, TranslationRequest
from ovenbird.server.openai.chat import ChatRequest
from ovenbird.server.openai.completions import CompletionRequest
from ovenbird.server.openai.documents import ExtractRequest, InputTokensRequest
from ovenbird.server.openai.embeddings import EmbeddingRequest
from ovenbird.server.openai.errors import error_body
from ovenbird.server.openai.models import list_models, retrieve_model
from ovenbird.server.openai.responses import ResponseRequest
from ovenbird.server.openai.tokens import DetokenizeRequest, TokenizeRequest
from ovenbird.server.request import Json, Request
from ovenbird.server.rerank import RerankRequest

JSON_ENDPOINTS: dict[str, type[Request]] = {
    "/v1/chat/completions": ChatRequest,
    "/v1/chat/completions/input_tokens": InputTokensRequest,
    "/v1/completions": CompletionRequest,
    "/v1/responses": ResponseRequest,
    "/v1/embeddings": EmbeddingRequest,
    **dict.fromkeys(("/v1/rerank", "/v1/reranking", "/v2/rerank"), RerankRequest),
    "/extract": ExtractRequest,
    "/tokenize": TokenizeRequest,
    "/detokenize": DetokenizeRequest,
}
FORM_ENDPOINTS: dict[str, type[Request]] = {
    "/v1/audio/transcriptions": TranscriptionRequest,
    "/v1/audio/translations": TranslationRequest,
}


def _also_without_v1(routes: Json) -> Json:
    """As llama-server has them, for a client whose base URL lacks the /v1."""
    return routes | {path.removeprefix("/v1"): route for path, route in routes.items()}


OPENAI = Dialect(
    requests=_also_without_v1(JSON_ENDPOINTS),
    forms=_also_without_v1(FORM_ENDPOINTS),
    queries=_also_without_v1({"/v1/models": list_models, "/v1/models/{model:path}": retrieve_model}),
    error_body=error_body,
    says_done=True,
)
