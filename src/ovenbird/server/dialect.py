"""What tells one API from another."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from typing import Literal

from ovenbird.server.catalog import Catalog
from ovenbird.server.errors import ApiError
from ovenbird.server.request import Json, Request

# Answers a GET. It is given the model that the path or the query names, or "".
Query = Callable[[Catalog, str], Awaitable[Json]]


@dataclass(frozen=True, kw_only=True)
class Dialect:
    """One API: its routes, and the form of its errors and streams.

    `requests` are sent as JSON and `forms` as multipart. A stream is server-sent events or lines of JSON.
    With `says_done`, a stream of events that have no `type` ends with `data: [DONE]`.
    """

    requests: Mapping[str, type[Request]]
    forms: Mapping[str, type[Request]] = field(default_factory=dict)
    queries: Mapping[str, Query] = field(default_factory=dict)
    error_body: Callable[[ApiError], Json]
    framing: Literal["sse", "ndjson"] = "sse"
    says_done: bool = False
