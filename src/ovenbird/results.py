"""The values that an engine hands to its callers."""

from dataclasses import asdict, dataclass, field
from typing import Any, Literal

FinishReason = Literal["stop", "length", "cancelled", "tool_calls"]


@dataclass(frozen=True)
class ToolCall:
    """A model's request to call a tool.

    `arguments` is the text of a JSON object. In a reply that was cut short it may be unfinished.
    """

    id: str
    name: str
    arguments: str


@dataclass(frozen=True)
class ToolCallDelta:
    """A piece of the call numbered `index`. Its first piece has the id and name; `arguments` are to be joined."""

    index: int
    id: str | None
    name: str | None
    arguments: str


@dataclass(frozen=True, slots=True)
class Logprob:
    """A token's log-probability under the model, before penalties and temperature, and the likeliest tokens there."""

    token: int
    text: str
    bytes: bytes
    logprob: float
    alternatives: list["Logprob"] = field(default_factory=list)


@dataclass(frozen=True, slots=True)
class Usage:
    """The token counts of a reply. `cached_tokens` is the part of `prompt_tokens` that was not computed again."""

    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int
    reasoning_tokens: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0


@dataclass(frozen=True, slots=True)
class Timings:
    """The seconds that a reply took. A step that served several sessions counts in full for each.

    `prefill` is the model's time up to the first token and `decode` its time afterwards. `sampling` covers penalties,
    constraints and the draw. `first_token` and `total` are wall-clock times from the call.
    """

    prefill: float
    decode: float
    sampling: float
    first_token: float
    total: float


@dataclass(frozen=True, slots=True)
class Reply:
    """What one call generated.

    `dropped` are the messages that `overflow="drop_oldest"` gave up for it, and `dropped_messages` is their count.
    `dropped_indices` are their places in the conversation: for `Engine.chat`, in the list that it was given.
    """

    text: str
    tokens: list[int]
    finish_reason: FinishReason
    logprobs: list[Logprob] | None
    reasoning: str
    tool_calls: list[ToolCall]
    usage: Usage
    timings: Timings = field(compare=False)
    dropped_messages: int = 0
    prompt_logprobs: list[Logprob | None] | None = None
    stop_string: str | None = None  # the one that ended it
    dropped: list[dict[str, Any]] = field(default_factory=list)
    dropped_indices: list[int] = field(default_factory=list)

    def to_dict(self) -> dict[str, Any]:
        """The same fields as dicts and lists, ready for `json.dumps`. A token's bytes become a list of numbers."""
        return asdict(self, dict_factory=lambda items: {k: list(v) if k == "bytes" else v for k, v in items})


@dataclass(slots=True)
class Chunk:
    """The next piece of a reply. The first has any `prompt_logprobs`. The last is `done`, and has the whole `reply`."""

    text: str
    tokens: list[int]
    logprobs: list[Logprob] | None
    reasoning: str
    tool_calls: list[ToolCallDelta]
    reply: Reply | None = None
    prompt_logprobs: list[Logprob | None] | None = None

    @property
    def done(self) -> bool:
        return self.reply is not None


@dataclass(frozen=True, slots=True)
class Stats:
    """An engine's load. Open sessions hold `used_pages`; closed ones left `cached_pages`, which yield on demand.

    `memory_bytes` is its part of the budget: weights, working memory and cache, with those of a draft and a tower.
    """

    running: int
    queued: int
    used_pages: int
    cached_pages: int
    total_pages: int
    cache_bytes: int
    memory_bytes: int = 0


@dataclass(frozen=True, slots=True)
class Progress:
    """How far a reply has come. `processed_tokens` are those of the prompt that are done, cached or not."""

    prompt_tokens: int
    processed_tokens: int
    cached_tokens: int
    completion_tokens: int


@dataclass(frozen=True, slots=True)
class Startup:
    """Seconds that opening an engine spent on reading the model and on compiling it."""

    load: float
    compile: float
