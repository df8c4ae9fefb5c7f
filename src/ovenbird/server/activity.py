"""What one request is doing and has done, in counts and never in text: for the log, and for `ps`."""

from contextvars import ContextVar
from dataclasses import dataclass, field

from ovenbird import Progress, Session


@dataclass(eq=False)
class Activity:
    """`sessions` write the request's replies. One with none, such as for embeddings, may have `input_tokens`."""

    model: str = ""
    load_seconds: float = 0.0
    sessions: list[Session] = field(default_factory=list)
    input_tokens: int = 0
    _ended: list[Progress] = field(default_factory=list)

    def replies(self) -> list[Progress]:
        return [progress for session in self.sessions if (progress := session.progress)] or self._ended

    def end(self) -> None:
        """Keep only the counts. An idle connection holds its last request's activity, and sessions hold their model."""
        self._ended = self.replies()
        self.sessions = []

    def total(self) -> Progress:
        replies = self.replies()
        return Progress(
            prompt_tokens=self.input_tokens + sum(reply.prompt_tokens for reply in replies),
            processed_tokens=self.input_tokens + sum(reply.processed_tokens for reply in replies),
            cached_tokens=sum(reply.cached_tokens for reply in replies),
            completion_tokens=sum(reply.completion_tokens for reply in replies),
        )

    def __str__(self) -> str:
        total = self.total()
        parts = [self.model]
        if self.load_seconds:
            parts.append(f"waited {self.load_seconds:.3f} s to load")
        if total.prompt_tokens:
            parts.append(f"{total.prompt_tokens} prompt tokens, {total.cached_tokens} cached")
            parts.append(f"{total.completion_tokens} written")
        return ", ".join(parts)


# Set by whoever will log the request that the present task answers.
CURRENT: ContextVar[Activity | None] = ContextVar("activity", default=None)
