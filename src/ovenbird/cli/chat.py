"""`ovenbird chat`."""

import logging
import os
import random
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import ovenbird
from ovenbird.base.errors import InputError, OptionError
from ovenbird.cli.flags import ENGINE, SETTINGS, ModelArgument, parse_setting, with_flags
from ovenbird.cli.run import media_part, show_reply, timing_summary, user_content
from ovenbird.cli.terminal import drawing_stream, note
from ovenbird.settings import PER_SESSION

if TYPE_CHECKING:
    from ovenbird import Engine, Session

_HELP = """\
/undo             take back your last message and its reply
/clear            start again
/history          show the conversation
/image FILE       send a picture with your next message; may be repeated
/audio FILE       the same for a sound clip
/system TEXT      replace the system message; without TEXT, show it
/set NAME VALUE   change a setting, such as temperature; without VALUE, reset it; alone, show the changed ones
/save FILE        save the conversation, for --session FILE
/exit             leave, as Ctrl-D does
Ctrl-C stops a reply. Alt-Enter starts a new line. Up and Down recall your messages."""
_SHOWN_ON_RESUMING = 2
_OVERFLOW = SETTINGS["overflow"]._replace(help="What to do when the context is full. Default: drop_oldest.")


@with_flags(settings=SETTINGS | {"overflow": _OVERFLOW}, options=ENGINE)
def chat(
    model: ModelArgument,
    system: Annotated[str | None, typer.Option(metavar="TEXT", help="A system message for a new conversation.")] = None,
    session: Annotated[Path | None, typer.Option(metavar="FILE", help="Resume from it, and save every turn.")] = None,
    *,
    settings: dict[str, Any],
    options: dict[str, Any],
) -> None:
    """Talk with a model."""
    with _without_overflow_warnings(), ovenbird.Engine(model, **options) as engine:
        if session and session.exists():
            current = engine.load_session(session, lora=settings.get("lora"))
            _check_resumed(current, session, system, settings)
        else:
            current = engine.session(**{"overflow": "drop_oldest", **settings})
            if system is not None:
                current.add_message("system", system)
        per_call = {name: value for name, value in settings.items() if name not in PER_SESSION}
        _Chat(engine, current, session, per_call).converse()


def _check_resumed(session: "Session", file: Path, system: str | None, settings: dict[str, Any]) -> None:
    if system is not None and session.messages[:1] != [{"role": "system", "content": system}]:
        raise OptionError(f"{file} holds a conversation with another system message; leave out --system")
    for name in settings.keys() & PER_SESSION:
        saved = getattr(session.settings, name)
        if settings[name] != saved and name != "lora":  # The adapter may have moved, and loading has checked it.
            raise OptionError(f"{file} was saved with {name}={saved!r}, which lasts for a whole session; leave it out")


class _Chat:
    def __init__(self, engine: "Engine", session: "Session", file: Path | None, settings: dict[str, Any]) -> None:
        self._engine = engine
        self._session = session
        self._file = file
        self._settings = settings  # for each reply, over the session's own
        self._media: list[dict[str, str]] = []  # for the next message
        self._is_seeded = "seed" in settings
        self._commands: dict[str, Callable[[], None]] = {
            "/undo": self._undo,
            "/clear": self._clear,
            "/history": self._show_history,
            "/help": lambda: note(_HELP),
        }
        self._commands_with_text: dict[str, Callable[[str], None]] = {
            "/image": partial(self._attach, "image"),
            "/audio": partial(self._attach, "audio"),
            "/system": self._set_system,
            "/set": self._set,
            "/save": self._save_as,
        }

    def converse(self) -> None:
        note(f"{self._engine.name}, with a context of {self._engine.context_length:,} tokens. /help lists commands.")
        if typed := self._typed():
            note(f"Resuming {self._file} after {len(self._session.messages)} messages.")
            self._show_history(_SHOWN_ON_RESUMING)
        for line in _read_lines(typed):
            if line.strip() in ("/exit", "/quit"):
                break
            try:
                self._obey(line)
            except (ovenbird.OvenbirdError, OSError) as error:
                if not sys.stdin.isatty() or isinstance(error, BrokenPipeError):  # nobody is there to try again
                    raise
                note(f"error: {error}")

    def _obey(self, line: str) -> None:
        word, rest = _first_word(line)
        if word in self._commands_with_text:
            self._commands_with_text[word](rest)
        elif word in self._commands and rest:
            note(f"{word} takes nothing after it")
        elif word in self._commands:
            self._commands[word]()
        elif word.startswith("/") and word[1:].isalpha() and not rest:  # "/tmp is full" is a message
            note(f"there is no command {word}; /help lists them")
        elif word:
            self._answer(line)

    def _answer(self, text: str) -> None:
        session = self._session
        content = user_content(text, self._media)
        self._media = []  # even if they are refused, or no later message could be sent
        session.add_message("user", content)
        with _interrupt_calls(session.cancel):
            reply = show_reply(session.stream(**self._settings))
        if reply.dropped_messages:
            note(f"[the context was full, so the oldest {reply.dropped_messages} messages were dropped]")
        if reply.finish_reason == "cancelled":
            note("[stopped]")
        elif reply.finish_reason == "length" and len(session.tokens) == self._engine.context_length:
            note("[the reply filled the context; older turns will make room for your next message]")
        note(f"[{timing_summary(reply)}]\n")
        self._save()

    def _attach(self, kind: str, typed: str) -> None:
        noun, example = ("picture", "photo.jpg") if kind == "image" else ("clip", "question.wav")
        if not typed:
            raise InputError(f"name a {noun}, as in /{kind} {example}")
        self._media.append(media_part(kind, _typed_path(typed)))
        note(f"[the {noun} goes with your next message]")

    def _set_system(self, text: str) -> None:
        messages = self._session.messages
        old = messages.pop(0)["content"] if messages and messages[0]["role"] == "system" else None
        if not text:
            note("[there is no system message]" if old is None else f"system: {old}")
            return
        self._rebuild([{"role": "system", "content": _unquoted(text)}, *messages], {})
        note("[the system message is set]")

    def _set(self, text: str) -> None:
        name, typed = _first_word(text)
        if name == "parameter":  # Ollama's spellings are `/set parameter NAME VALUE` and `/set system TEXT`.
            name, typed = _first_word(typed)
        name = name.replace("-", "_")
        if name == "system":
            self._set_system(typed)
        elif not name:
            for changed, value in self._session.settings.updated(self._settings).changed(SETTINGS).items():
                note(f"{changed} {value!r}")
        else:
            self._session.settings.updated({name: None})  # refuses an unknown name, and suggests the nearest
            value = parse_setting(name, typed) if typed else getattr(self._engine.defaults, name)
            self._rebuild(self._session.messages, {name: value})
            self._settings.pop(name, None)
            if name == "seed":
                self._is_seeded = bool(typed)
            note(f"[{name} is {getattr(self._session.settings, name)!r}]")

    def _rebuild(self, messages: list[dict[str, Any]], changes: dict[str, Any]) -> None:
        """A session's settings and past are fixed, so go on in a new one. The prefix cache spares most of the work."""
        settings = {name: getattr(self._session.settings, name) for name in SETTINGS}
        session = self._engine.session(**settings | changes)
        session.add_messages(messages)
        self._session.close()
        self._session = session
        self._save()

    def _save_as(self, typed: str) -> None:
        path = _typed_path(typed) if typed else self._file
        if path is None:
            raise InputError("name a file, as in /save talk.session")
        if path.exists() and not _is_saved_session(path):
            raise InputError(f"{path} is not a saved session, so it is left as it is; choose another name")
        self._session.save(path)
        note(f"[saved; `--session {path}` resumes it]")

    def _undo(self) -> None:
        self._session.undo()
        self._went_back("[your last message and its reply are gone]")

    def _clear(self) -> None:
        system = [message for message in self._session.messages[:1] if message["role"] == "system"]
        self._media = []
        self._session.rewind(0)
        self._session.add_messages(system)
        self._went_back("[the conversation is empty]")

    def _went_back(self, notice: str) -> None:
        if not self._is_seeded:  # or the same question would get the same answer again
            self._settings["seed"] = random.getrandbits(63)
        note(notice)
        self._save()

    def _show_history(self, last: int = 0) -> None:
        for message in self._session.messages[-last:]:
            note(f"{message['role']}: {_text_of(message, names_media=True)}")

    def _typed(self) -> list[str]:
        return [_text_of(message) for message in self._session.messages if message["role"] == "user"]

    def _save(self) -> None:
        if self._file:
            self._session.save(self._file)


def _first_word(text: str) -> tuple[str, str]:
    word, rest, *_ = [*text.strip().split(maxsplit=1), "", ""]
    return word, rest


def _unquoted(text: str) -> str:
    for quote in ('"""', '"', "'"):
        inner = text.removeprefix(quote).removesuffix(quote)
        if text == f"{quote}{inner}{quote}" and quote not in inner:
            return inner
    return text


def _typed_path(typed: str) -> Path:
    """A terminal puts quotes around a file that is dropped on it, or a backslash before each space."""
    return Path(os.path.expanduser(_unquoted(typed).replace("\\ ", " ")))  # noqa: PTH111 (Path's raises for a stranger)


def _is_saved_session(path: Path) -> bool:
    from ovenbird.sessions.file.records import SIGNATURE

    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(SIGNATURE)) == SIGNATURE


def _text_of(message: dict[str, Any], names_media: bool = False) -> str:
    content = message["content"]
    names = {"image_url": "[picture] ", "input_audio": "[clip] "} if names_media else {}
    if isinstance(content, list):
        return "".join(part.get("text", names.get(part["type"], "")) for part in content)
    return content or ""


def _read_lines(history: list[str]) -> Iterator[str]:
    if not sys.stdin.isatty():
        try:
            yield from (line.rstrip("\n") for line in open(sys.stdin.fileno(), encoding="utf-8-sig", closefd=False))  # noqa: SIM115
        except UnicodeDecodeError as error:
            raise InputError("standard input is not UTF-8 text; save it as UTF-8") from error
        return
    from prompt_toolkit import PromptSession
    from prompt_toolkit.history import InMemoryHistory
    from prompt_toolkit.key_binding import KeyBindings
    from prompt_toolkit.output import create_output

    keys = KeyBindings()
    keys.add("escape", "enter")(lambda event: event.current_buffer.newline(copy_margin=False))
    prompt: PromptSession[str] = PromptSession(
        ">>> ", history=InMemoryHistory(history), key_bindings=keys, output=create_output(drawing_stream())
    )
    while True:
        try:
            yield prompt.prompt()
        except KeyboardInterrupt:
            note("[Ctrl-D or /exit leaves]")
        except EOFError:
            return


@contextmanager
def _without_overflow_warnings() -> Iterator[None]:
    """Dropped turns get a notice of our own."""
    logger = logging.getLogger("ovenbird.chat.editor")
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(logging.NOTSET)


@contextmanager
def _interrupt_calls(action: Callable[[], None]) -> Iterator[None]:
    previous = signal.signal(signal.SIGINT, lambda *_: action())
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)
