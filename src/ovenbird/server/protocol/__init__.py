"""One file per endpoint: the request's schema, and how it is answered."""

from ovenbird.server.protocol.audio import TranscriptionRequest, TranslationRequest
from ovenbird.server.protocol.chat import ChatRequest
from ovenbird.server.protocol.completions import CompletionRequest
from ovenbird.server.protocol.embeddings import EmbeddingRequest
from ovenbird.server.protocol.request import Request
from ovenbird.server.protocol.responses import ResponseRequest
from ovenbird.server.protocol.tokens import DetokenizeRequest, TokenizeRequest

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
