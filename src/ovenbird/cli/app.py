"""The table of commands, and what they all have in common: logging, progress and how they end."""

import errno
import functools
import logging
import os
import pkgutil
import sys
from collections.abc import Callable
from typing import Annotated, Any

import typer

import ovenbird
from ovenbird.cli.flags import LOGGING, with_flags
from ovenbird.cli.terminal import note, prepare_streams, progress_bars
from ovenbird.server.config import SMALL_MODEL

# Each command's module in this package, and its function there. A name of two words is in a group.
COMMANDS = {
    "run": "run:run",
    "chat": "chat:chat",
    "transcribe": "transcribe:transcribe",
    "embed": "embed:embed",
    "batch": "batch:batch",
    "serve": "serve:serve",
    "ps": "running:ps",
    "stop": "running:stop",
    "inspect": "inspect:inspect",
    "graph": "graph:graph",
    "trace": "graph:trace",
    "compare": "graph:compare",
    "search": "models:search",
    "pull": "models:pull",
    "create": "models:create",
    "list": "models:list_models",
    "rm": "models:remove_model",
    "convert": "convert:convert",
    "bench": "bench:bench",
    "perplexity": "perplexity:perplexity",
    "devices": "inspect:devices",
    "cache list": "cache:list_cache",
    "cache clear": "cache:clear_cache",
}
_GROUPS = {"cache": "Show or empty the cache of compiled code and converted models."}
_FIRST_STEPS = f"""\b
To begin:
  ovenbird chat {SMALL_MODEL}   download a small model and talk to it
  ovenbird search qwen gguf                           find another on the hub
  ovenbird pull llama3.2                              or fetch one by Ollama's name for it
  ovenbird serve                                      serve all that you have, with a chat page
"""
_STYLE: dict[str, Any] = {"no_args_is_help": True, "rich_markup_mode": None, "pretty_exceptions_enable": False}


def main() -> None:
    prepare_streams()
    build_app()(prog_name="ovenbird")


def build_app() -> typer.Typer:
    app = typer.Typer(add_completion=False, context_settings={"help_option_names": ["-h", "--help"]}, **_STYLE)
    app.callback(epilog=_FIRST_STEPS)(_root)
    groups = {"": app} | {name: typer.Typer(help=summary, **_STYLE) for name, summary in _GROUPS.items()}
    for full_name, home in COMMANDS.items():
        group, _, name = full_name.rpartition(" ")
        command = pkgutil.resolve_name(f"{__package__}.{home}")
        groups[group].command(name)(_supervised(command))
    for name in _GROUPS:
        app.add_typer(groups[name], name=name)
    return app


def _show_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"ovenbird {ovenbird.__version__}")
        raise typer.Exit


def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """Run language and speech models on this machine."""


def _supervised(command: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(command)
    def supervise(*, logging_flags: dict[str, Any], **arguments: Any) -> None:
        logger = logging.getLogger("ovenbird")
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter("%(levelname)s: %(message)s"))
        logger.setLevel(logging_flags.get("log_level", "warning").upper())
        logger.addHandler(handler)
        try:
            with progress_bars():
                command(**arguments)
            sys.stdout.flush()
        except (ovenbird.OvenbirdError, OSError, MemoryError) as error:
            if _is_closed_pipe(error):  # the reader has all that it wants, as after `| head`
                _discard_output()
                return
            logger.debug("the error came from here", exc_info=True)
            note(f"error: {str(error) or 'out of memory'}")
            try:
                sys.stdout.flush()
            except OSError:
                _discard_output()
            raise typer.Exit(1) from None
        finally:
            logger.removeHandler(handler)

    return with_flags(logging_flags=LOGGING)(supervise)


def _is_closed_pipe(error: Exception) -> bool:
    """Windows calls writing to one an invalid argument."""
    is_invalid = isinstance(error, OSError) and error.errno == errno.EINVAL and not error.filename
    return isinstance(error, BrokenPipeError) or (sys.platform == "win32" and is_invalid)


def _discard_output() -> None:
    """Python flushes standard output as it exits, which would fail all over again."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
