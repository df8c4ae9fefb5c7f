"""One file per endpoint: the request's schema, and how it is answered."""

from ovenbird.server.openai.audio import TranscriptionRequest, TranslationRequest
from ovenbird.server.openai.chat import ChatRequest
from ovenbird.server.openai.completions import CompletionRequest
from ovenbird.server.openai.embeddings import EmbeddingRequest
from ovenbird.server.openai.request import Request
from ovenbird.server.openai.responses import ResponseRequest
from ovenbird.server.openai.tokens import DetokenizeRequest, TokenizeRequest

JSON_ENDPOINTS: dict[str, type[Request]] = {
    "/v1/chat/completions": ChatRequest,
    "/v1/completions": CompletionRequest,
    "/v1/responses": ResponseRequest,
    "/v1/embeddings": EmbeddingRequest,
    "/tokenize": TokenizeRequest,
    "/detokenize": DetokenizeRequest,
}
FORM_ENDPOINTS: dict[str, type[Request]] = {
    "/v1/audio/transcriptions": TranscriptionRequest,
    "/v1/audio/translations": TranslationRequest,
}
