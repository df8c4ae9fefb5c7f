"""Putting together the job for a conversation's next reply, on the caller's thread."""

import copy
from functools import cached_property
from typing import TYPE_CHECKING

from ovenbird.chat.conversation import Conversation
from ovenbird.chat.editor import ConversationEditor
from ovenbird.chat.formats.reply_format import ReplyFormat
from ovenbird.chat.reply.reader import ReplyReader
from ovenbird.generation.generation import Generation, Prompt
from ovenbird.generation.output import Output
from ovenbird.generation.prompt_scores import PromptScorer, ScoreCache
from ovenbird.generation.reasoning_budget import ReasoningBudget
from ovenbird.generation.sampler import Penalties, Sampler
from ovenbird.generation.speculation import NewDrafters
from ovenbird.generation.speculation.rounds import Speculation
from ovenbird.loading.model import Model
from ovenbird.media.encoders import MediaEncoders
from ovenbird.media.inputs import MediaInputs
from ovenbird.runner.model_runner import ModelRunner
from ovenbird.runtime.sequence import Sequence
from ovenbird.settings import Settings

if TYPE_CHECKING:
    from ovenbird.chat.constraints import Constraint, ConstraintCompiler


class Generator:
    """The maker of an engine's reply jobs."""

    def __init__(
        self,
        model: Model,
        runner: ModelRunner,
        editor: ConversationEditor,
        encoders: MediaEncoders,
        new_drafters: NewDrafters,
    ) -> None:
        self._model = model
        self._runner = runner
        self._editor = editor
        self._encoders = encoders
        self._new_drafters = new_drafters
        self._scores = ScoreCache()

    def job(
        self, sequence: Sequence, conversation: Conversation, settings: Settings, *, streaming: bool, started: float
    ) -> Generation:
        """A reply that was cut short goes on: its tokens so far are given to the new sampler and reader."""
        vocabulary = self._model.vocabulary
        before = conversation.tokens[: conversation.reply_start]
        earlier = conversation.tokens[conversation.reply_start :]
        layout = self._editor.reply_format(conversation, conversation.reply_start, settings.skip_special_tokens)

        constraint: Constraint | ReasoningBudget | None
        constraint = self._constraint(layout, settings) if conversation.constraints else None
        if settings.reasoning_budget is not None and layout.reasoning:
            constraint = ReasoningBudget(settings.reasoning_budget, vocabulary, layout, constraint)
        sampler = Sampler(settings, vocabulary, self._penalties(settings, before), constraint)
        sampler.accept(earlier)

        stop = settings.stop if settings.ignore_eos else settings.stop + self._model.stop
        reader = ReplyReader(vocabulary, layout, stop, prompt=before, earlier=earlier)
        dropped = {index: copy.deepcopy(message.for_caller()) for index, message in conversation.dropped.items()}
        output = Output(reader, sampler.logprobs, dropped, streaming=streaming, has_stops=bool(stop))

        room = self._runner.context_length - len(conversation.tokens)
        prompt = Prompt(
            tokens=conversation.tokens,
            room=room if settings.max_tokens is None else min(room, settings.max_tokens),
            settings=settings,
            vocabulary=vocabulary,
            started=started,
            media=self.media(conversation, settings),
            scorer=self._scorer(sequence, conversation.tokens, settings),
        )
        drafters = self._new_drafters(settings)
        speculation = Speculation(drafters) if drafters else None
        return Generation(sequence, prompt, sampler, output, speculation)

    def media(self, conversation: Conversation, settings: Settings) -> MediaInputs | None:
        """The inputs that one job needs for the conversation's media, if it has any."""
        if not (media := conversation.media):
            return None
        return self._encoders.inputs(self._runner, conversation.tokens, media, settings.cache_salt)

    def _scorer(self, sequence: Sequence, tokens: list[int], settings: Settings) -> PromptScorer | None:
        if settings.prompt_logprobs is None:
            return None
        long_rope = self._model.long_rope
        namespace = sequence.namespace._replace(is_long=long_rope is not None and len(tokens) > long_rope.short_length)
        return PromptScorer(self._scores, namespace, tokens, settings.prompt_logprobs)

    def _penalties(self, settings: Settings, prompt: list[int]) -> Penalties | None:
        vocabulary = self._model.vocabulary
        banned = vocabulary.suppressed_ids
        rules = self._model.token_rules
        if Penalties.apply_to(settings) or banned or rules:
            return Penalties(settings, self._model.vocabulary_size, banned, prompt, rules, vocabulary.end_ids)
        return None

    def _constraint(self, layout: ReplyFormat, settings: Settings) -> "Constraint | None":
        return self._constraints.compile(
            layout, json_schema=settings.json_schema, regex=settings.regex, grammar=settings.grammar
        )

    @cached_property
    def _constraints(self) -> "ConstraintCompiler":
        from ovenbird.chat.constraints import ConstraintCompiler

        return ConstraintCompiler(self._model.vocabulary, self._model.vocabulary_size)
