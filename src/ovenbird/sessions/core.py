"""One loaded model and all that its sessions share."""

import logging
import os
import time
from collections.abc import Collection
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING

from ovenbird.base.disk_cache import DiskCache
from ovenbird.base.errors import ModelError
from ovenbird.base.options import Options
from ovenbird.chat.conversation import Conversation
from ovenbird.chat.editor import Editor
from ovenbird.chat.reply.reader import ReplyReader
from ovenbird.chat.reply.reply_format import ReplyFormat
from ovenbird.chat.template.chat_template import ChatTemplate
from ovenbird.generation.draft import Drafter, DraftModel
from ovenbird.generation.generation import Request
from ovenbird.generation.sampler import Penalties
from ovenbird.generation.speculation import Lookup, Speculation
from ovenbird.loading.model import load_model
from ovenbird.results import Startup
from ovenbird.runtime.driver import Runner
from ovenbird.runtime.job import Job
from ovenbird.runtime.sequence import Sequence
from ovenbird.sessions.lora import Adapters, Lease
from ovenbird.settings import Settings

if TYPE_CHECKING:
    from ovenbird.chat.constraints import Constraint, ConstraintCompiler

log = logging.getLogger(__name__)

Name = str | os.PathLike[str]

_MAX_ENCODED_TOKENS = 8192
_DRAFT_SHARE = 0.25  # of `cache_memory`


class Core:
    def __init__(self, name: Name, options: Options, chat_template: str | None, draft: Name | None) -> None:
        started = time.perf_counter()
        self.model = model = load_model(name, options)
        self.disk_cache = DiskCache(options.cache_folder)
        self.defaults = Settings().updated(model.defaults)
        loaded = time.perf_counter()

        self._lookup = draft == "lookup"
        self._draft: DraftModel | None = None
        if draft is not None:
            self.check_generates()
        if draft is not None and not self._lookup:
            self._draft = DraftModel(draft, model, _with_share(options, _DRAFT_SHARE))
            options = _with_share(options, 1 - _DRAFT_SHARE)
        if not model.causal and options.chunk_size is None:
            options = replace(options, chunk_size=min(model.context_length, _MAX_ENCODED_TOKENS))
        program = model.compile(options)
        self.startup = Startup(loaded - started, time.perf_counter() - loaded)
        log.info("%s: loaded in %.2f s, compiled in %.2f s", model.name, self.startup.load, self.startup.compile)

        self._adapters = Adapters(model)
        self.runner = Runner(program, self._adapters.inputs)
        self.context, limited_by = self._context(options)
        template = ChatTemplate(
            model.chat_template if chat_template is None else chat_template, model.vocabulary, model.name
        )
        self.editor = Editor(template, model.vocabulary, self.context, limited_by)

    def _context(self, options: Options) -> tuple[int, str]:
        """The most tokens in one sequence, and the option that would allow more."""
        limits = self.runner.store.limits
        if not self.model.causal and limits.tokens < limits.context:
            return limits.tokens, "chunk_size"
        if limits.context < self.runner.program.limits.context:
            level = logging.WARNING if options.context_length else logging.INFO
            log.log(level, "the cache's memory holds %d tokens, so a session can be no longer", limits.context)
            return limits.context, "cache_memory"
        return limits.context, "context_length"

    def check_generates(self) -> None:
        if not self.model.can_generate:
            raise ModelError(f"{self.model.name} is an embedding model, which writes no text; use Engine.embed")

    def lease(self, settings: Settings) -> Lease | None:
        self.runner.check_open()
        return None if settings.lora is None else self._adapters.lease(settings.lora, settings.lora_scale, self.runner)

    def new_sequence(self, lease: Lease | None = None) -> Sequence:
        return self.runner.store.new(lease.adaptation if lease else None)

    def request(self, conversation: Conversation, settings: Settings, started: float) -> Request:
        """All that the next reply needs. What it keeps from token to token is made again from a cut reply's tokens."""
        model, tokens, start = self.model, conversation.tokens, conversation.reply_start
        prompt, earlier = tokens[:start], tokens[start:]
        layout = self.editor.reply_format(conversation, start)
        stop = settings.stop if settings.ignore_eos else settings.stop + model.stop
        penalties = None
        if Penalties.apply_to(settings) or model.vocabulary.suppressed_ids:
            penalties = Penalties(settings, model.vocabulary_size, model.vocabulary.suppressed_ids, prompt)
            penalties.accept(earlier)
        room = self.context - len(tokens)
        return Request(
            prompt=tokens,
            room=room if settings.max_tokens is None else min(room, settings.max_tokens),
            settings=settings,
            vocabulary=model.vocabulary,
            reader=ReplyReader(model.vocabulary, layout, stop, prompt=prompt, earlier=earlier),
            has_stops=bool(stop),
            penalties=penalties,
            constraint=self._constraint(layout, settings, earlier) if conversation.constraints else None,
            speculation=self._speculation(settings),
            dropped_messages=conversation.dropped,
            started=started,
        )

    def complete(self, jobs: Collection[Job]) -> None:
        """Run jobs whose sequences serve nothing else."""
        try:
            with self.runner.locked():
                for job in jobs:
                    self.runner.submit(job)
            self.runner.wait(lambda: all(job.done for job in jobs))
            if error := next((job.error for job in jobs if job.error), None):
                raise error
        finally:
            for job in jobs:
                self.runner.retire(job.sequence)

    def close(self) -> None:
        self.runner.close()
        if draft := self._draft:
            self._draft = None
            draft.program.close()

    @cached_property
    def _constraints(self) -> "ConstraintCompiler":
        from ovenbird.chat.constraints import ConstraintCompiler

        return ConstraintCompiler(self.model.vocabulary, self.model.vocabulary_size)

    def _constraint(self, layout: ReplyFormat, settings: Settings, earlier: list[int]) -> "Constraint | None":
        given = {"json_schema": settings.json_schema, "regex": settings.regex, "grammar": settings.grammar}
        if constraint := self._constraints.compile(layout, **given):
            for token in earlier:
                constraint.accept(token)
        return constraint

    def _speculation(self, settings: Settings) -> Speculation | None:
        if self._draft:
            return Speculation(Drafter(self._draft, settings))
        return Speculation(Lookup()) if self._lookup else None


def _with_share(options: Options, share: float) -> Options:
    return replace(options, cache_memory=options.cache_memory and max(1, int(options.cache_memory * share)))
