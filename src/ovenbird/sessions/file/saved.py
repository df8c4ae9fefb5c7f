"""Saving a session and loading it again."""

import hashlib
import io
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from ovenbird.base.disk_cache import DiskCache, cache_key
from ovenbird.base.errors import InputError, ModelError, OptionError, StateError
from ovenbird.base.files import PRIVATE, atomic_path
from ovenbird.base.tokens import indivisible, visible_ids
from ovenbird.chat.conversation import CONSTRAINING, RENDERING, Conversation
from ovenbird.chat.editor import ConversationEditor
from ovenbird.formats.model_file import ModelFile
from ovenbird.loading.model import Model
from ovenbird.media.encoders import MediaEncoders
from ovenbird.models.drafter import without_prediction_layers
from ovenbird.runner.forward import LoraHandle
from ovenbird.runner.model_runner import ModelRunner
from ovenbird.sessions.file.records import RecordReader, RecordWriter
from ovenbird.sessions.file.saved_cache import SavedCache
from ovenbird.sessions.file.saved_media import SavedMedia
from ovenbird.sessions.lora import Adapters
from ovenbird.sessions.state import State, namespace_of
from ovenbird.settings import Settings

Place = str | os.PathLike[str] | BinaryIO

MAX_HEADER_BYTES = 256 << 20
_MAX_STOPS = 16
_POSITIONS = ("preamble", "turn_start", "reply_start")
_CONVERSATION = ("messages", "turn", "rendering", "prompted", "constraints", *_POSITIONS)


class SessionFiles:
    """The writer and reader of one engine's saved sessions."""

    def __init__(
        self,
        model: Model,
        runner: ModelRunner,
        editor: ConversationEditor,
        adapters: Adapters,
        encoders: MediaEncoders,
        disk: DiskCache,
    ) -> None:
        self._encoders = encoders
        self._model = model
        self._driver = runner.driver
        self._editor = editor
        self._adapters = adapters
        self._disk = disk
        self._cache = SavedCache(runner)

    def save(self, state: State, place: Place) -> None:
        sequence = self._driver.new_sequence(state.sequence.namespace)
        try:
            self._driver.clone(state.sequence, sequence, state.conversation.tokens, pin=True)
            cache = self._cache.describe(sequence)
            saved = SavedMedia.of(state.conversation)
            header = {
                "model": {"name": self._model.name, "digest": self._weights_digest},
                "adapter": state.lora.digest or None,
                "settings": asdict(replace(state.settings, lora=state.lora.path)),
                "conversation": {name: getattr(state.conversation, name) for name in _CONVERSATION},
                "cache": cache,
                **saved.counts,
                "spans": saved.write_spans(sequence.tokens),
                "projector": self._projector_digest if saved.media else None,
            }
            with _opened(place, "wb") as file:
                writer = RecordWriter(file)
                writer.write(json.dumps(header, default=saved.write_message).encode())
                writer.write(np.array(visible_ids(sequence.tokens), "<u4").tobytes())
                for medium in saved.media:
                    writer.write(medium.data)
                self._cache.write(sequence, cache["stops"], writer)
                writer.write()
        finally:
            self._driver.retire(sequence)

    def load(self, place: Place, lora: str | os.PathLike[str] | None) -> State:
        with _opened(place, "rb") as file:
            reader = RecordReader(file, _name(place))
            encoded_header = reader.read(MAX_HEADER_BYTES)
            encoded_tokens = reader.read(MAX_HEADER_BYTES)
            try:
                header = json.loads(encoded_header)
                self._check_model(header["model"], reader.name)
                tokens = self._model.vocabulary.check_ids(np.frombuffer(encoded_tokens, "<u4").tolist())
                settings = Settings().updated(header["settings"])
                adapter = header["adapter"]
                conversation = self._conversation(header, tokens, reader)
                cache = _cache(header["cache"], tokens)
                if conversation.media and header["projector"] != self._projector_digest:
                    cache["layout"] = None  # it is computed again
            except (OptionError, InputError) as error:
                raise reader.damaged(str(error)) from error
            except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
                raise reader.damaged(f"its header is malformed ({error!r:.100})") from error
            self._editor.check_length(len(tokens), reader.name)
            settings = settings if lora is None else settings.updated({"lora": lora})
            handle = self._adapter(settings, adapter, reader.name)
            sequence = self._driver.new_sequence(namespace_of(settings, handle), tokens)
            try:
                has_cache = self._cache.read(sequence, cache, reader)
                if file is not place and file.read(1):
                    raise reader.damaged("there is more after its end")
                self._driver.unpin(sequence, keep=has_cache)
            except BaseException:
                self._driver.retire(sequence)
                raise
        return State(settings, conversation, sequence, handle)

    def _conversation(self, header: dict[str, Any], tokens: list[int], reader: RecordReader) -> Conversation:
        pictures = header.get("pictures", 0)  # version 1 has none
        clips = header.get("clips", 0)  # and nor has version 2
        if pictures and "vision" not in self._encoders.modalities:
            raise StateError(f"{reader.name} has pictures, and {self._model.name} cannot see; give it its mmproj")
        if clips and "audio" not in self._encoders.modalities:
            raise StateError(f"{reader.name} has sound, and {self._model.name} cannot hear; give it its mmproj")
        saved = SavedMedia.read(reader, pictures, clips)
        saved.restore_spans(tokens, header.get("spans", []), self._encoders, reader.name)
        conversation = _conversation(header["conversation"], tokens, saved)
        if not set(saved.media) <= set(conversation.media):
            raise ValueError("a picture or a clip is in no message")
        return conversation

    @cached_property
    def _weights_digest(self) -> str:
        return self._digest(self._model.file) if self._model.file else self._model.digest()

    @cached_property
    def _digest_without_drafter(self) -> str:
        """That of the same model from a converter which leaves out its prediction layers."""
        return self._digest(without_prediction_layers(self._model.file)) if self._model.file else self._weights_digest

    @cached_property
    def _projector_digest(self) -> str:
        return self._weights_digest if self._model.encoders else self._digest(self._encoders.projector)

    def _digest(self, file: ModelFile) -> str:
        """It leaves the metadata out, so a file that was renamed, split or converted again is still the same model."""

        def compute() -> bytes:
            digest = hashlib.sha256()
            for name, tensor in sorted(file.tensors.items()):
                digest.update(f"{name} {tensor.type.name} {tensor.nbytes}\n".encode())
                for piece in tensor.pieces():
                    digest.update(piece.data.data)
            return digest.digest()

        file.check_unchanged()
        return self._disk.remember("digests", cache_key("weights", file.digest(), len(file.tensors)), compute).hex()

    def _check_model(self, saved: dict[str, Any], name: str) -> None:
        if saved["digest"] != self._weights_digest and saved["digest"] != self._digest_without_drafter:
            raise StateError(
                f"{name} was saved with other weights ({saved['name']!r:.200}) than those of {self._model.name}; "
                "open that model, with the same quantisation"
            )

    def _adapter(self, settings: Settings, digest: object, name: str) -> LoraHandle:
        """The path comes from the file, so all that is done with it is to read an adapter and compare its digest."""
        try:
            handle = self._adapters.acquire(settings)
        except ModelError as error:
            message = f"{name} needs its adapter: {error}; if that has moved, give its path as `lora`"
            raise StateError(message) from error
        if (handle.digest or None) != digest:
            which = "another adapter than" if digest else "no adapter, so it cannot go on with"
            raise StateError(f"{name} was saved with {which} {settings.lora}; load it with what it was saved with")
        return handle


@contextmanager
def _opened(place: Place, mode: str) -> Iterator[Any]:
    try:
        if not isinstance(place, str | os.PathLike):
            if isinstance(place, io.TextIOBase) or not hasattr(place, "read" if mode == "rb" else "write"):
                raise InputError(f"a session is kept in a path or a binary file, not in {type(place).__name__}")
            yield place
        elif mode == "rb":
            with Path(place).expanduser().open(mode) as file:
                yield file
        else:
            with atomic_path(Path(place).expanduser().resolve(), PRIVATE) as partial, partial.open(mode) as file:
                yield file
    except OSError as error:
        if isinstance(error, TimeoutError) and error.errno is None:  # the caller's own, from an alarm's handler
            raise
        verb = "read" if mode == "rb" else "write"
        raise StateError(f"cannot {verb} {_name(place)}: {error.strerror or error}") from error


def _name(place: Place) -> str:
    name = place if isinstance(place, str | os.PathLike) else getattr(place, "name", None)
    return os.fspath(name) if isinstance(name, str | os.PathLike) else "the session file"


def _conversation(saved: dict[str, Any], tokens: list[int], media: SavedMedia) -> Conversation:
    preamble, turn_start, reply_start = positions = [saved[name] for name in _POSITIONS]
    if any(type(position) is not int or not 0 <= position <= len(tokens) for position in positions):
        raise ValueError("a position is outside the tokens")
    if turn_start > reply_start or (saved["messages"] and preamble > turn_start):
        raise ValueError("its positions are out of order")
    return Conversation(
        tokens,
        messages=tuple(map(media.read_message, saved["messages"])),
        turn=None if saved["turn"] is None else media.read_message(saved["turn"]),
        constraints=Settings().updated(saved["constraints"]).changed(CONSTRAINING),
        prompted=bool(saved["prompted"]),
        preamble=preamble,
        turn_start=turn_start,
        reply_start=reply_start,
    ).with_rendering(Settings().updated(saved["rendering"]).changed(RENDERING))


def _cache(saved: dict[str, Any], tokens: list[int]) -> dict[str, Any]:
    stops = saved["stops"]
    possible = {indivisible(tokens, n).start for n in stops if type(n) is int and 0 < n < len(tokens)}
    if len(stops) > _MAX_STOPS or stops != sorted(possible):
        raise ValueError("the cache does not fit the tokens")
    return {"layout": saved["layout"], "stops": stops}
