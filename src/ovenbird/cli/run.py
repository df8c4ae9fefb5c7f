"""`ovenbird run`, and how a reply is shown."""

import json
import sys
from collections.abc import Iterable, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import ovenbird
from ovenbird.base.errors import InputError
from ovenbird.cli.flags import ENGINE, SETTINGS, JsonFlag, ModelArgument, with_flags
from ovenbird.cli.terminal import input_name, note, read_document, show, show_json
from ovenbird.formats.document import Document, Part, joined

if TYPE_CHECKING:
    from ovenbird.results import Chunk, Reply

_FILE_HELP = "A text file or a PDF to put before PROMPT; - for standard input."


@with_flags(settings=SETTINGS, options=ENGINE)
def run(
    model: ModelArgument,
    prompt: Annotated[str | None, typer.Argument(metavar="PROMPT", help="Default: standard input.")] = None,
    file: Annotated[str | None, typer.Option("--file", "-f", metavar="FILE", help=_FILE_HELP)] = None,
    image: Annotated[list[Path] | None, typer.Option(metavar="FILE", help="A picture; may be repeated.")] = None,
    audio: Annotated[list[Path] | None, typer.Option(metavar="FILE", help="A sound clip; may be repeated.")] = None,
    system: Annotated[str | None, typer.Option(metavar="TEXT", help="A system message.")] = None,
    raw: Annotated[bool, typer.Option("--raw", help="Continue the prompt as it is, with no chat template.")] = False,
    as_json: JsonFlag = False,
    *,
    settings: dict[str, Any],
    options: dict[str, Any],
) -> None:
    """Stream one answer."""
    if raw and (system is not None or image or audio):
        flag = "--image" if image else "--audio" if audio else "--system"
        raise typer.BadParameter(f"{flag} needs the chat template, which --raw leaves out")
    media = [media_part("image", path) for path in image or ()] + [media_part("audio", path) for path in audio or ()]
    documents = _read_prompt(prompt, file, is_spoken=bool(audio))
    with ovenbird.Engine(model, **options) as engine, engine.session(**settings) as session:
        can_see = engine.can_see and not raw
        parts = [*joined(part for document in documents for part in document.parts(can_see=can_see))]
        if raw:
            session.add_query_chunk(str(parts[-1]), parse_special=True)
        else:
            opening = [] if system is None else [{"role": "system", "content": system}]
            content = [*media, *map(_content_part, parts)] if media or len(parts) > 1 else parts[0]
            session.add_messages([*opening, {"role": "user", "content": content}])
        if as_json:
            show_json(session.predict().to_dict())
            return
        reply = show_reply(session.stream())
    for entry in reply.logprobs or ():
        note("  ".join(f"{option.text!r} {option.logprob:.3f}" for option in (entry, *entry.alternatives)))
    if reply.finish_reason == "length" and len(reply.tokens) != settings.get("max_tokens"):
        note(f"the reply was cut short: the context of {engine.context_length:,} tokens is full")
    note(f"load {engine.startup.load:.2f} s, compile {engine.startup.compile:.2f} s, {timing_summary(reply)}")


def media_part(kind: str, path: Path) -> dict[str, str]:
    if not path.is_file():
        raise InputError(f"cannot read {path}: there is no such file")
    return {"type": kind, kind: str(path)}


def user_content(text: str, media: Sequence[dict[str, str]]) -> str | list[dict[str, str]]:
    return [*media, {"type": "text", "text": text}] if media else text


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
    usage = reply.usage
    timings = reply.timings

    def phase(name: str, tokens: int, seconds: float) -> str:
        return f"{name} {tokens:,} tokens" + (f" at {tokens / seconds:,.1f}/s" if tokens and seconds else "")

    prefill = phase("prefill", usage.prompt_tokens - usage.cached_tokens, timings.prefill)
    decode = phase("decode", max(usage.completion_tokens - 1, 0), timings.decode)  # the prefill yields the first
    return f"{prefill}, {decode}, sampling {timings.sampling:.2f} s"


def _read_prompt(prompt: str | None, file: str | None, *, is_spoken: bool) -> list[Document]:
    """What is piped in, the file, then the prompt: a model follows an instruction best when it comes last."""
    if prompt is None and file is None:
        if is_spoken:  # the clip may be the whole question
            piped = [_read_part("-")] if _input_is_redirected() else []
            return [document for document in piped if not document.is_empty]
        if not _input_is_redirected():
            raise typer.BadParameter("give a PROMPT, --file or standard input; `ovenbird chat` is the interactive one")
        file = "-"
    if prompt == file == "-":
        raise typer.BadParameter("standard input can be read only once; give - as PROMPT or as --file")
    documents = [_read_part(file)] if file is not None else []
    if prompt != "-" and file not in ("-", "/dev/stdin") and _input_is_redirected():
        documents.insert(0, _read_part("-"))
    instruction = _read_part("-") if prompt == "-" else Document("the prompt", text=prompt or "")
    if all(document.is_empty for document in documents):
        if instruction.is_empty:
            raise InputError("the prompt is empty; give it as an argument, with --file or on standard input")
        if file is not None:
            raise InputError(f"{input_name(file)} is empty; leave out --file")
    return [*documents, instruction]


def _read_part(file: str) -> Document:
    document = read_document(file)
    return replace(document, text=document.text.removesuffix("\n"))  # an editor's last line end is no part of it


def _content_part(part: Part) -> dict[str, str]:
    return {"type": "text", "text": part} if isinstance(part, str) else {"type": "image", "image": part.url}


def _input_is_redirected() -> bool:
    """Anything but a terminal counts, as for `ollama run`: the pipes of Node.js and ksh are sockets."""
    return sys.stdin is not None and not sys.stdin.isatty()
