"""Log-probabilities in the form that OpenAI, Ollama and llama-server share."""

from collections.abc import Sequence

from ovenbird import Chunk, Logprob, Reply
from ovenbird.server.request import Json

_MIN_LOGPROB = -9999.0  # what OpenAI sends for an impossible token: JSON has no infinity


def text_logprobs(source: Chunk | Reply) -> list[Logprob] | None:
    """Without the token that stopped the reply, unless that is part of the text."""
    reply = source.reply if isinstance(source, Chunk) else source
    logprobs = source.logprobs
    if logprobs and reply and reply.finish_reason != "length" and not reply.text.encode().endswith(logprobs[-1].bytes):
        return logprobs[:-1]
    return logprobs


def finite(logprob: Logprob) -> float:
    return max(_MIN_LOGPROB, logprob.logprob)


def logprob_entries(logprobs: Sequence[Logprob] | None, *, with_ids: bool = False) -> list[Json]:
    def entry(one: Logprob) -> Json:
        fields = {"token": one.text, "bytes": list(one.bytes), "logprob": finite(one)}
        return {"id": one.token, **fields} if with_ids else fields

    return [entry(chosen) | {"top_logprobs": list(map(entry, chosen.alternatives))} for chosen in logprobs or ()]
