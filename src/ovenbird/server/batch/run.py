"""Running a file of requests in OpenAI's batch format."""

import asyncio
import hashlib
from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import aclosing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ovenbird.base.errors import InputError
from ovenbird.server import limits
from ovenbird.server.batch.output import ID_PREFIX, BatchOutput
from ovenbird.server.batch.work import Work
from ovenbird.server.catalog import Catalog
from ovenbird.server.errors import ApiError
from ovenbird.server.openai import JSON_ENDPOINTS, error_body
from ovenbird.server.request import Json, Request, new_id, parse_json

_WAITING_PER_RUNNING = 8  # Results are written in order, so this many can wait behind a slow one.


@dataclass(frozen=True)
class _Line:
    """A line of input. Its `id` follows from its content, so it is known after others were added, mended or moved."""

    number: int
    id: str
    data: bytes


def run_batch(
    catalog: Catalog, source: Path, target: Path, *, work: Work, concurrency: int, progress: Callable[[int, int], None]
) -> BatchOutput:
    """Answer each line of `source` that `target` has no answer to. `progress` gets the lines done, and in all."""
    if target.exists() and target.samefile(source):
        raise InputError(f"{target} is the input; choose another file for the results")
    model = next(iter(catalog.served))
    ids = {line.id for line in _read(source, model)}
    if not ids:
        raise InputError(f"{source} has no requests; give it one JSON object per line")
    with BatchOutput(target, source, ids, work) as output:

        def write(record: Json) -> None:
            output.write(record)
            progress(len(output.ids), len(ids))

        progress(len(output.ids), len(ids))
        asyncio.run(_Run(catalog, concurrency).answer(_read(source, model), output.ids, write))
    return output


class _Run:
    def __init__(self, catalog: Catalog, concurrency: int) -> None:
        self._catalog = catalog
        self._running = asyncio.Semaphore(concurrency)
        self._window = concurrency * _WAITING_PER_RUNNING
        self._first_use: dict[str | int, int] = {}  # of each custom_id, as a line number

    async def answer(self, lines: Iterator[_Line], done: set[str], write: Callable[[Json], None]) -> None:
        pending: deque[asyncio.Task[Json]] = deque()
        for line in lines:
            custom_id, request = self._check(line)
            if line.id not in done:
                pending.append(asyncio.create_task(self._record(line, custom_id, request)))
            if len(pending) >= self._window:
                write(await pending.popleft())
        while pending:
            write(await pending.popleft())

    def _check(self, line: _Line) -> tuple[str | int | None, Request | ApiError]:
        custom_id = None
        try:
            if len(line.data) > limits.BODY_BYTES:
                raise ApiError(f"the line is over the limit of {limits.BODY_BYTES >> 20} MiB")
            entry = parse_json(line.data)
            if not isinstance(entry, dict) or not isinstance(entry.get("custom_id"), str | int):
                raise ApiError("a line must be a JSON object with a custom_id, a url and a body")
            custom_id = entry["custom_id"]
            if (first := self._first_use.setdefault(custom_id, line.number)) != line.number:
                raise ApiError(f"line {first} has the same one", field="custom_id")
            return custom_id, _request(entry)
        except ApiError as error:
            return custom_id, error

    async def _record(self, line: _Line, custom_id: str | int | None, request: Request | ApiError) -> Json:
        try:
            if isinstance(request, ApiError):
                raise request
            async with self._running, aclosing(request.answer(self._catalog)) as answer:
                body = await anext(answer)
            status = 200
            failure = None
        except Exception as cause:
            error = ApiError.of(cause)
            body = error_body(error)
            status = error.status
            code = error.code or body["error"]["type"]
            failure = {"code": code, "message": f"line {line.number}: {error}", "line": line.number}
        response = {"status_code": status, "request_id": new_id("req_"), "body": body}
        return {"id": line.id, "custom_id": custom_id, "response": response, "error": failure}


def _request(entry: dict[str, Any]) -> Request:
    url = entry.get("url", "/v1/chat/completions")
    if entry.get("method", "POST") != "POST":
        raise ApiError("it must be 'POST'", field="method")
    if not isinstance(url, str) or url not in JSON_ENDPOINTS:
        raise ApiError(f"it must be one of {', '.join(JSON_ENDPOINTS)}", field="url")
    request = JSON_ENDPOINTS[url].parse(entry.get("body"))
    if request.streams:
        raise ApiError("a batch cannot stream; leave it out", field="stream")
    return request


def _read(source: Path, model: str) -> Iterator[_Line]:
    """Blank lines are passed over. Bytes that are not UTF-8 come through as they are, and spoil only their line."""
    copies: Counter[str] = Counter()
    with source.open(encoding="utf-8-sig", errors="surrogateescape") as file:
        for number, text in enumerate(iter(lambda: file.readline(limits.BODY_BYTES + 2), ""), 1):
            rest = text
            while rest and not rest.endswith("\n"):  # Skip what is left of an overlong line, without holding it.
                rest = file.readline(limits.BODY_BYTES)
            if data := text.strip().encode(errors="surrogateescape"):
                digest = hashlib.sha256(ascii(model).encode() + data).hexdigest()[:24]
                yield _Line(number, f"{ID_PREFIX}{digest}_{copies[digest]}", data)
                copies[digest] += 1
