"""/completion and /infill"""

from typing import ClassVar

from pydantic import Field

from ovenbird import Chunk, Engine, Reply
from ovenbird.server import limits
from ovenbird.server.conversation import TopLogprobs
from ovenbird.server.generate import Infill, Prompt, generate, timings
from ovenbird.server.logprobs import logprob_entries, text_logprobs
from ovenbird.server.request import Answer, Json, List, Shape, TokenIds, filled
from ovenbird.server.sampling import GenerationRequest
from ovenbird.server.served import Served


class LlamaCompletionRequest(GenerationRequest):
    """A request to continue raw text or token ids."""

    INPUT = "prompt"
    HARMLESS = GenerationRequest.HARMLESS | {"id_slot", "n_keep", "n_cache_reuse", "response_fields"}
    NEUTRAL: ClassVar = {**GenerationRequest.NEUTRAL, "seed": -1, "n_cmpl": 1, "n": 1, "post_sampling_probs": False}

    prompt: str | TokenIds = Field(examples=["Once upon a time"])
    n_probs: TopLogprobs = 0
    return_tokens: bool = False
    return_progress: bool = False

    def to_continue(self) -> Prompt:
        return self.prompt

    def shaped_settings(self) -> Json:
        return {"logprobs": self.n_probs or None}

    async def respond(self, served: Served[Engine]) -> Answer:
        async with generate(served, [self.to_continue()], self.settings(served.settings)) as replies:
            if not self.stream:
                (reply,) = await replies.finished()
                yield await served.run(self._piece, reply) | _ending(reply, served.name)
                return
            yield {}
            if self.return_progress:
                async for progress in replies.prompt_progress():
                    yield {"index": 0, "content": "", "tokens": [], "stop": False, "prompt_progress": progress}
            async for _, chunk in replies:
                yield self._piece(chunk) | (_ending(chunk.reply, served.name) if chunk.reply else {"stop": False})

    def _piece(self, source: Chunk | Reply) -> Json:
        tokens = source.tokens if self.stream or self.return_tokens else []
        probabilities = logprob_entries(text_logprobs(source), with_ids=True)
        return {"index": 0, "content": source.text, "tokens": tokens, **filled(completion_probabilities=probabilities)}


class ExtraFile(Shape):
    """Another file of the project, as context for filling a gap."""

    filename: str = "tmp"
    text: str


class InfillRequest(LlamaCompletionRequest):
    """A request for the text between a prefix and a suffix. `prompt` is the start of that text."""

    INPUT = "input_prefix"

    prompt: str = ""
    input_prefix: str
    input_suffix: str
    input_extra: List[ExtraFile] = Field([], max_length=limits.MESSAGES)

    def to_continue(self) -> Prompt:
        files = [(file.filename, file.text) for file in self.input_extra]
        return Infill(self.input_prefix, self.input_suffix, self.prompt, files)


def _ending(reply: Reply, model: str) -> Json:
    usage = reply.usage
    stop_string = reply.stop_string
    return {
        "stop": True,
        "model": model,
        "stop_type": "limit" if reply.finish_reason == "length" else "word" if stop_string else "eos",
        "stopping_word": stop_string or "",
        "truncated": False,
        "tokens_predicted": usage.completion_tokens,
        "tokens_evaluated": usage.prompt_tokens,
        "tokens_cached": usage.cached_tokens,
        "timings": timings(reply),
    }
