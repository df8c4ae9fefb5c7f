"""Opening a served model, at first and again when its files have changed."""

import time
from collections.abc import Hashable, Mapping
from dataclasses import replace
from typing import Any

from ovenbird import Engine, Transcriber
from ovenbird.base.cancellation import Turns, standing_aside
from ovenbird.base.errors import ModelChangedError, ModelError
from ovenbird.formats.open_file import FileStamp
from ovenbird.loading import hub
from ovenbird.loading.sources import Source
from ovenbird.server import limits
from ovenbird.server.card import SPEECH_JOBS, Card, read_card

Runner = Engine | Transcriber

_QUIET_SECONDS = 0.25  # A file that has not been written to for this long is taken to be whole.


class Opener:
    """One model as the user named it: where it is, the options that it is opened with, and its card."""

    def __init__(self, typed: str, source: Source, card: Card, options: Mapping[str, Any]) -> None:
        self.typed = typed
        self.source = source
        self.options = options
        self.card = self._with_options(card)
        self.opening = Turns(1)
        self._stamps = source.stamps()
        self._manifest = FileStamp(source.manifest.path) if source.manifest else None

    @property
    def weights(self) -> Hashable:
        """Equal for models that one engine can run, such as two Modelfiles over one blob."""
        manifest = self.source.manifest
        return self.source.path, manifest and manifest.blobs.get("projector"), repr(self.options)

    @property
    def is_superseded(self) -> bool:
        """Whether its name in Ollama's store has been given to another model."""
        return self._manifest is not None and self._manifest.changed()

    def open(self) -> Runner:
        stamps = self._stamps
        try:
            if self.card.jobs == SPEECH_JOBS:
                return Transcriber(self.typed, **self.options)
            engine = Engine(self.typed, **self.options)
        except ModelError as error:
            if _any_changed(stamps):  # It was half written, rather than damaged.
                raise ModelChangedError(str(error)) from None
            raise
        self.card.learn_from(engine)
        return engine

    def open_beside(self, runner: Runner) -> Runner:
        """This model, on the weights that another name has loaded."""
        if isinstance(runner, Transcriber):
            return runner
        with hub.offline():
            engine = runner.variant(self.typed, chat_template=self.options.get("chat_template"))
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

    def _with_options(self, card: Card) -> Card:
        card.context_length = self.options.get("context_length") or card.context_length
        if "chat_template" in self.options:
            card.set_template(self.options["chat_template"])
        return card


def _any_changed(stamps: tuple[FileStamp, ...]) -> bool:
    return any(stamp.changed() for stamp in stamps)
