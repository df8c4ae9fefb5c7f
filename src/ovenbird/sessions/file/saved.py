"""Saving a session and loading it again. docs/sessions.md describes the format, which must never change meaning."""

import hashlib
import io
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from ovenbird.base.disk_cache import cache_key
from ovenbird.base.errors import InputError, ModelError, OptionError, StateError
from ovenbird.base.files import atomic_path
from ovenbird.chat.conversation import CONSTRAINING, RENDERING, Conversation
from ovenbird.chat.messages import check_message
from ovenbird.runtime.sequence import Sequence
from ovenbird.sessions.core import Core
from ovenbird.sessions.file.records import RecordReader, RecordWriter
from ovenbird.sessions.file.saved_cache import describe, read_cache, write_cache
from ovenbird.sessions.lora import Lease
from ovenbird.settings import Settings

Place = str | os.PathLike[str] | BinaryIO

MAX_HEADER_BYTES = 256 << 20
_MAX_STOPS = 16
_POSITIONS = ("preamble", "turn_start", "reply_start")
_CONVERSATION = ("messages", "turn", "rendering", "prompted", "constraints", *_POSITIONS)


@dataclass(frozen=True)
class State:
    """All that makes up a session."""

    settings: Settings
    conversation: Conversation
    sequence: Sequence
    lease: Lease | None


def save(core: Core, state: State, place: Place) -> None:
    with core.runner.locked():
        sequence = state.sequence.fork()  # the store does not know this one, so its pages stay while it is written
        sequence.assign(state.conversation.tokens)
    try:
        header = {
            "model": {"name": core.model.name, "digest": _weights_digest(core)},
            "adapter": state.lease and state.lease.adaptation.digest,
            "settings": asdict(replace(state.settings, lora=state.lease.path if state.lease else None)),
            "conversation": {name: getattr(state.conversation, name) for name in _CONVERSATION},
            "cache": (cache := describe(core, sequence)),
        }
        with _opened(place, "wb") as file:
            writer = RecordWriter(file)
            writer.write(json.dumps(header).encode())
            writer.write(np.array(sequence.tokens, "<u4").tobytes())
            write_cache(core, sequence, cache["stops"], writer)
            writer.write()
    finally:
        with core.runner.locked():
            sequence.truncate(0)


def load(core: Core, place: Place, lora: str | os.PathLike[str] | None) -> State:
    with _opened(place, "rb") as file:
        reader = RecordReader(file, _name(place))
        encoded_header, encoded_tokens = reader.read(MAX_HEADER_BYTES), reader.read(MAX_HEADER_BYTES)
        try:
            header = json.loads(encoded_header)
            _check_model(core, header["model"], reader.name)
            tokens = core.model.vocabulary.check_ids(np.frombuffer(encoded_tokens, "<u4").tolist())
            settings, adapter = Settings().updated(header["settings"]), header["adapter"]
            conversation = _conversation(header["conversation"], tokens)
            cache = _cache(header["cache"], len(tokens))
        except (OptionError, InputError) as error:
            raise reader.damaged(str(error)) from error
        except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
            raise reader.damaged(f"its header is malformed ({error!r:.100})") from error
        core.editor.check_length(len(tokens), reader.name)
        settings = settings if lora is None else settings.updated({"lora": lora})
        lease = _lease(core, settings, adapter, reader.name)
        sequence = core.new_sequence(lease)
        sequence.tokens = tokens.copy()
        try:
            read_cache(core, sequence, cache, reader)
            if file is not place and file.read(1):
                raise reader.damaged("there is more after its end")
        except BaseException:
            with core.runner.locked():
                sequence.truncate(0)
            raise
    return State(settings, conversation, sequence, lease)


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
            with atomic_path(Path(place).expanduser().resolve()) as partial, partial.open(mode) as file:
                yield file
    except OSError as error:
        verb = "read" if mode == "rb" else "write"
        raise StateError(f"cannot {verb} {_name(place)}: {error.strerror or error}") from error


def _name(place: Place) -> str:
    name = place if isinstance(place, str | os.PathLike) else getattr(place, "name", None)
    return os.fspath(name) if isinstance(name, str | os.PathLike) else "the session file"


def _weights_digest(core: Core) -> str:
    """It leaves the metadata out, so a file that was renamed, split or converted again is still the same model."""
    if (file := core.model.file) is None:
        return core.model.digest()

    def compute() -> bytes:
        digest = hashlib.sha256()
        for name, tensor in sorted(file.tensors.items()):
            digest.update(f"{name} {tensor.type.name} {tensor.data.nbytes}\n".encode())
            digest.update(tensor.data.data)
        return digest.digest()

    return core.disk_cache.remember("digests", cache_key("weights", core.model.digest()), compute).hex()


def _check_model(core: Core, saved: dict[str, Any], name: str) -> None:
    if saved["digest"] != _weights_digest(core):
        raise StateError(
            f"{name} was saved with other weights ({saved['name']!r:.200}) than those of {core.model.name}; "
            "open that model, with the same quantisation"
        )


def _conversation(saved: dict[str, Any], tokens: list[int]) -> Conversation:
    preamble, turn_start, reply_start = positions = [saved[name] for name in _POSITIONS]
    if any(type(position) is not int or not 0 <= position <= len(tokens) for position in positions):
        raise ValueError("a position is outside the tokens")
    if turn_start > reply_start or (saved["messages"] and preamble > turn_start):
        raise ValueError("its positions are out of order")
    return Conversation(
        tokens,
        messages=tuple(map(check_message, saved["messages"])),
        turn=None if saved["turn"] is None else check_message(saved["turn"]),
        rendering=Settings().updated(saved["rendering"]).changed(RENDERING),
        constraints=Settings().updated(saved["constraints"]).changed(CONSTRAINING),
        prompted=bool(saved["prompted"]),
        preamble=preamble,
        turn_start=turn_start,
        reply_start=reply_start,
    )


def _cache(saved: dict[str, Any], length: int) -> dict[str, Any]:
    stops = saved["stops"]
    if len(stops) > _MAX_STOPS or stops != sorted({n for n in stops if type(n) is int and 0 < n < length}):
        raise ValueError("the cache does not fit the tokens")
    return {"layout": saved["layout"], "stops": stops}


def _lease(core: Core, settings: Settings, digest: object, name: str) -> Lease | None:
    """The path comes from the file, so all that is done with it is to read an adapter and compare its digest."""
    try:
        lease = core.lease(settings)
    except ModelError as error:
        raise StateError(f"{name} needs its adapter: {error}; if that has moved, give its path as `lora`") from error
    if (lease.adaptation.digest if lease else None) != digest:
        which = "another adapter than" if digest else "no adapter, so it cannot go on with"
        raise StateError(f"{name} was saved with {which} {settings.lora}; load it with what it was saved with")
    return lease
