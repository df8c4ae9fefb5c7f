"""`ovenbird chat`."""

import logging
import random
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import ovenbird
from ovenbird.base.errors import ContextOverflowError, InputError, OptionError, StateError, TemplateError
from ovenbird.cli.flags import ENGINE, SETTINGS, ModelArgument, with_flags
from ovenbird.cli.run import show_reply, timing_summary
from ovenbird.cli.terminal import note

if TYPE_CHECKING:
    from ovenbird import Engine, Session

_HELP = """\
/undo       take back your last message and its reply
/clear      start again
/history    show the conversation
/exit       leave, as Ctrl-D does
Ctrl-C stops a reply. Alt-Enter starts a new line. Up and Down recall your messages."""
_SHOWN_ON_RESUMING = 2


@with_flags(settings=SETTINGS, options=ENGINE)
def chat(
    model: ModelArgument,
    system: Annotated[str | None, typer.Option(metavar="TEXT", help="A system message for a new conversation.")] = None,
    session: Annotated[Path | None, typer.Option(metavar="FILE", help="Resume from it, and save every turn.")] = None,
    *,
    settings: dict[str, Any],
    options: dict[str, Any],
) -> None:
    """Talk with a model."""
    from ovenbird.settings import PER_SESSION

    logging.getLogger("ovenbird.chat.editor").setLevel(logging.ERROR)  # dropped turns get a notice of our own
    with ovenbird.Engine(model, **options) as engine:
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
    for name in ("lora_scale", "overflow"):
        if name in settings and settings[name] != (saved := getattr(session.settings, name)):
            raise OptionError(f"{file} was saved with {name}={saved!r}, which lasts for a whole session; leave it out")


class _Chat:
    def __init__(self, engine: "Engine", session: "Session", file: Path | None, settings: dict[str, Any]) -> None:
        self._engine, self._session, self._file, self._settings = engine, session, file, settings
        self._is_seeded = "seed" in settings
        self._commands: dict[str, Callable[[], None]] = {
            "/undo": self._undo,
            "/clear": self._clear,
            "/history": self._show_history,
            "/help": lambda: note(_HELP),
        }

    def converse(self) -> None:
        note(f"{self._engine.name}, with a context of {self._engine.context_length:,} tokens. /help lists commands.")
        if typed := self._typed():
            note(f"Resuming {self._file} after {len(self._session.messages)} messages.")
            self._show_history(_SHOWN_ON_RESUMING)
        for line in _read_lines(typed):
            word = line.strip()
            if word in ("/exit", "/quit"):
                return
            try:
                if word in self._commands:
                    self._commands[word]()
                elif word.startswith("/") and word[1:].isalpha():
                    note(f"there is no command {word}; /help lists them")
                elif word:
                    self._answer(line)
            except (ContextOverflowError, InputError, StateError, TemplateError) as error:
                if not sys.stdin.isatty():  # nobody is there to try again
                    raise
                note(f"error: {error}")

    def _answer(self, text: str) -> None:
        session = self._session
        session.add_message("user", text)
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

    def _undo(self) -> None:
        self._session.undo()
        self._went_back("[your last message and its reply are gone]")

    def _clear(self) -> None:
        system = [message for message in self._session.messages[:1] if message["role"] == "system"]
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
            note(f"{message['role']}: {message['content']}")

    def _typed(self) -> list[str]:
        return [message["content"] for message in self._session.messages if message["role"] == "user"]

    def _save(self) -> None:
        if self._file:
            self._session.save(self._file)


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
        ">>> ", history=InMemoryHistory(history), key_bindings=keys, output=create_output(sys.stderr)
    )
    while True:
        try:
            yield prompt.prompt()
        except KeyboardInterrupt:
            note("[Ctrl-D or /exit leaves]")
        except EOFError:
            return


@contextmanager
def _interrupt_calls(action: Callable[[], None]) -> Iterator[None]:
    previous = signal.signal(signal.SIGINT, lambda *_: action())
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)
