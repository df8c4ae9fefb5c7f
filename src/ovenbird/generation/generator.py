"""Putting together the job for a conversation's next reply, on the caller's thread."""

from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING

from ovenbird.base.errors import OptionError
from ovenbird.chat.conversation import Conversation
from ovenbird.chat.editor import Editor
from ovenbird.chat.reply.reader import ReplyReader
from ovenbird.chat.reply.reasoning_budget import ReasoningBudget
from ovenbird.chat.reply.reply_format import ReplyFormat
from ovenbird.formats.picture import Picture
from ovenbird.generation.generation import Generation, Prompt
from ovenbird.generation.output import Output
from ovenbird.generation.penalties import Penalties
from ovenbird.generation.sampler import Sampler
from ovenbird.generation.speculation import Drafter, Speculation
from ovenbird.loading.model import Model
from ovenbird.runtime.sequence import Sequence
from ovenbird.settings import Settings
from ovenbird.vision.inputs import PromptInputs

if TYPE_CHECKING:
    from ovenbird.chat.constraints import Constraint, ConstraintCompiler

NewDrafter = Callable[[Settings], Drafter]
See = Callable[[list[int], list[Picture]], PromptInputs]


class Generator:
    def __init__(self, model: Model, editor: Editor, context: int, new_drafter: NewDrafter | None, see: See) -> None:
        self._see = see
        self._model = model
        self._editor = editor
        self._context = context
        self._new_drafter = new_drafter

    def job(
        self, sequence: Sequence, conversation: Conversation, settings: Settings, *, streaming: bool, started: float
    ) -> Generation:
        """A reply that was cut short goes on: its tokens so far are given to the new sampler and reader."""
        vocabulary = self._model.vocabulary
        before = conversation.tokens[: conversation.reply_start]
        earlier = conversation.tokens[conversation.reply_start :]
        layout = self._editor.reply_format(conversation, conversation.reply_start)

        constraint: Constraint | ReasoningBudget | None
        constraint = self._constraint(layout, settings) if conversation.constraints else None
        if settings.reasoning_budget is not None and layout.reasoning:
            constraint = ReasoningBudget(settings.reasoning_budget, vocabulary, layout, constraint)
        sampler = Sampler(settings, vocabulary, self._penalties(settings, before), constraint)
        sampler.accept(earlier)

        stop = settings.stop if settings.ignore_eos else settings.stop + self._model.stop
        reader = ReplyReader(vocabulary, layout, stop, prompt=before, earlier=earlier)
        output = Output(reader, sampler.logprobs, streaming=streaming, has_stops=bool(stop))

        room = self._context - len(conversation.tokens)
        prompt = Prompt(
            tokens=conversation.tokens,
            room=room if settings.max_tokens is None else min(room, settings.max_tokens),
            settings=settings,
            vocabulary=vocabulary,
            dropped_messages=conversation.dropped,
            started=started,
            pictures=self._see(conversation.tokens, pictures) if (pictures := conversation.pictures) else None,
        )
        speculation = Speculation(self._new_drafter(settings)) if self._new_drafter else None
        return Generation(sequence, prompt, sampler, output, speculation)

    def _penalties(self, settings: Settings, prompt: list[int]) -> Penalties | None:
        suppressed = self._model.vocabulary.suppressed_ids
        if Penalties.apply_to(settings) or suppressed:
            return Penalties(settings, self._model.vocabulary_size, suppressed, prompt)
        return None

    def _constraint(self, layout: ReplyFormat, settings: Settings) -> "Constraint | None":
        given = {name: getattr(settings, name) for name in ("json_schema", "regex", "grammar")}
        try:
            return self._constraints.compile(layout, **given)
        except OptionError as error:
            blamed = (name for name in given if str(error).startswith(name))
            error.field = error.field or next(blamed, "tools")
            raise

    @cached_property
    def _constraints(self) -> "ConstraintCompiler":
        from ovenbird.chat.constraints import ConstraintCompiler

        return ConstraintCompiler(self._model.vocabulary, self._model.vocabulary_size)
