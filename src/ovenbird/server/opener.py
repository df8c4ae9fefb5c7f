"""Opening a served model, at first and again when its files have changed."""

import logging
import time
from collections.abc import Hashable
from dataclasses import replace

from ovenbird import Engine, Transcriber
from ovenbird.base.cancellation import Turns, standing_aside
from ovenbird.base.errors import ModelChangedError, ModelError, OptionError
from ovenbird.formats.open_file import FileStamp
from ovenbird.loading import hub
from ovenbird.loading.sources import Source
from ovenbird.server import limits
from ovenbird.server.card import SPEECH_JOBS, Card, read_card
from ovenbird.server.config import Models
from ovenbird.server.tailoring import Role, options_for, settings_for

log = logging.getLogger(__name__)

Runner = Engine | Transcriber

_QUIET_SECONDS = 0.25  # A file that has not been written to for this long is taken to be whole.


class Opener:
    """One model as the user named it: where it is, its options and settings, and its card."""

    def __init__(self, typed: str, source: Source, models: Models, role: Role) -> None:
        self.typed = typed
        self.source = source
        self.role = role
        card = read_card(source)
        self.options = options_for(source, card, models, role)
        self.settings = settings_for(source, models, role)
        self.card = self._with_options(card)
        self.opening = Turns(1)
        self._stamps = source.stamps()
        self._manifest = FileStamp(source.manifest.path) if source.manifest else None

    @property
    def weights(self) -> Hashable:
        """Equal for models that one engine can run, such as two Modelfiles over one blob."""
        manifest = self.source.manifest
        options = sorted((name, repr(value)) for name, value in self.options.items() if name != "chat_template")
        return self.source.path, manifest and manifest.blobs.get("projector"), *options

    @property
    def is_superseded(self) -> bool:
        """Whether its name in a store has been given to another model, or taken away."""
        manifest = self.source.manifest
        return bool(manifest and self._manifest and (self._manifest.changed() or not manifest.path.exists()))

    def open(self) -> Runner:
        stamps = self._stamps
        try:
            if self.card.jobs == SPEECH_JOBS:
                return Transcriber(self.source, **self.options)
            engine = self._open_engine()
        except ModelError as error:
            if _any_changed(stamps):  # It was half written, rather than damaged.
                raise ModelChangedError(str(error)) from None
            raise
        self._say_if_short(engine)
        self.card.learn_from(engine)
        return engine

    def open_beside(self, runner: Runner) -> Runner:
        """This model, on the weights that another name has loaded."""
        if isinstance(runner, Transcriber):
            return runner
        with hub.offline():
            engine = runner.variant(self.source, chat_template=self.options.get("chat_template"))
        self.card.learn_from(engine)
        return engine

    def catch_up(self) -> None:
        """If the files have changed, wait for the writing to end, and read the card again."""
        deadline = time.monotonic() + limits.COPY_WAIT_SECONDS
        with self.opening.taken(), standing_aside() as scope:
            stamps = self._stamps
            while _any_changed(stamps) and time.monotonic() < deadline:
                stamps = self.source.stamps()
                time.sleep(_QUIET_SECONDS)
                if scope:
                    scope.check()
            if stamps is not self._stamps:
                self._stamps = stamps
                self.source = replace(self.source)  # which forgets its format
                self.card = self._with_options(read_card(self.source))

    def _open_engine(self) -> Engine:
        try:
            return Engine(self.source, **self.options)
        except OptionError as error:  # A bundle's card cannot tell that it has less context than the flag asks for.
            if error.field != "context_length" or self.role != "several" or self.card.num_ctx:
                raise
        log.warning("%s has a shorter context than --context-length, and is served with that", self.source.label)
        return Engine(self.source, **{**self.options, "context_length": None})

    def _say_if_short(self, engine: Engine) -> None:
        """The engine says so itself only of a context that was asked for."""
        expected = self.card.context_length
        if engine.can_generate and "context_length" not in self.options and engine.context_length < (expected or 0):
            message = (
                "%s has room in memory for a context of %d of its %d tokens; --memory or --cache-memory gives more"
            )
            log.warning(message, self.source.label, engine.context_length, expected)

    def _with_options(self, card: Card) -> Card:
        card.context_length = self.options.get("context_length") or card.context_length
        if "chat_template" in self.options:
            card.set_template(self.options["chat_template"])
            card.has_go_template = False
        if quantize := self.options.get("quantize"):
            card.weight_type = quantize.upper()
        return card


def _any_changed(stamps: tuple[FileStamp, ...]) -> bool:
    return any(stamp.changed() for stamp in stamps)
