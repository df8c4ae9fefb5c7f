"""`ovenbird run`, and how a reply is shown."""

import json
import sys
from collections.abc import Iterable
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any

import typer

import ovenbird
from ovenbird.base.errors import InputError
from ovenbird.cli.flags import ENGINE, SETTINGS, JsonFlag, ModelArgument, with_flags
from ovenbird.cli.terminal import note, read_text, show, show_json

if TYPE_CHECKING:
    from ovenbird.results import Chunk, Reply


@with_flags(settings=SETTINGS, options=ENGINE)
def run(
    model: ModelArgument,
    prompt: Annotated[str | None, typer.Argument(metavar="PROMPT", help="Default: standard input.")] = None,
    file: Annotated[str | None, typer.Option("--file", "-f", metavar="FILE", help="Read the prompt from it.")] = None,
    system: Annotated[str | None, typer.Option(metavar="TEXT", help="A system message.")] = None,
    raw: Annotated[bool, typer.Option("--raw", help="Continue the prompt as it is, with no chat template.")] = False,
    as_json: JsonFlag = False,
    *,
    settings: dict[str, Any],
    options: dict[str, Any],
) -> None:
    """Stream one answer."""
    if raw and system is not None:
        raise typer.BadParameter("--system needs the chat template, which --raw leaves out")
    text = _read_prompt(prompt, file)
    with ovenbird.Engine(model, **options) as engine, engine.session(**settings) as session:
        if raw:
            session.add_query_chunk(text, parse_special=True)
        else:
            opening = [] if system is None else [{"role": "system", "content": system}]
            session.add_messages([*opening, {"role": "user", "content": text}])
        if as_json:
            show_json(asdict(session.predict(), dict_factory=_json_fields))
            return
        reply = show_reply(session.stream())
    for entry in reply.logprobs or ():
        note("  ".join(f"{option.text!r} {option.logprob:.3f}" for option in (entry, *entry.alternatives)))
    if reply.finish_reason == "length" and len(reply.tokens) != settings.get("max_tokens"):
        note(f"the reply was cut short: the context of {engine.context_length:,} tokens is full")
    note(f"load {engine.startup.load:.2f} s, compile {engine.startup.compile:.2f} s, {timing_summary(reply)}")


def show_reply(chunks: Iterable["Chunk"]) -> "Reply":
    """Text goes to standard output as it comes, reasoning to standard error, and each tool call is a line of JSON."""
    thinking = False
    for chunk in chunks:
        if chunk.reasoning:
            note(chunk.reasoning, end="")
            thinking = True
        if thinking and (chunk.text or chunk.done):
            note("\n")
            thinking = False
        show(chunk.text, end="")
    reply = chunk.reply
    assert reply is not None
    if not reply.text.endswith("\n") and (reply.text or not reply.tool_calls):
        show()
    for call in reply.tool_calls:
        show(json.dumps(asdict(call)))
    return reply


def timing_summary(reply: "Reply") -> str:
    usage, timings = reply.usage, reply.timings

    def phase(name: str, tokens: int, seconds: float) -> str:
        return f"{name} {tokens:,} tokens" + (f" at {tokens / seconds:,.1f}/s" if tokens and seconds else "")

    prefill = phase("prefill", usage.prompt_tokens - usage.cached_tokens, timings.prefill)
    decode = phase("decode", max(usage.completion_tokens - 1, 0), timings.decode)  # the prefill yields the first
    return f"{prefill}, {decode}, sampling {timings.sampling:.2f} s"


def _read_prompt(prompt: str | None, file: str | None) -> str:
    if prompt is not None and file is not None:
        raise typer.BadParameter("give either PROMPT or --file, not both")
    if prompt is None and file is None and (sys.stdin is None or sys.stdin.isatty()):
        raise typer.BadParameter("give a PROMPT, --file or standard input; `ovenbird chat` is the interactive command")
    if prompt is None or prompt == "-":
        prompt = read_text(file or "-").removesuffix("\n")  # an editor's last line end is no part of the prompt
    if not prompt:
        raise InputError("the prompt is empty; give it as an argument, with --file or on standard input")
    return prompt


def _json_fields(fields: list[tuple[str, Any]]) -> dict[str, Any]:
    return {name: list(value) if isinstance(value, bytes) else value for name, value in fields}
