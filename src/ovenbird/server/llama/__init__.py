"""The routes that llama-server has besides OpenAI's."""

from ovenbird.server.dialect import Dialect
from ovenbird.server.llama.completion import InfillRequest, LlamaCompletionRequest
from ovenbird.server.llama.properties import ApplyTemplateRequest, properties
from ovenbird.server.openai import error_body

LLAMA = Dialect(
    requests={"/completion": LlamaCompletionRequest, "/infill": InfillRequest, "/apply-template": ApplyTemplateRequest},
    queries={"/props": properties},
    error_body=error_body,
)
