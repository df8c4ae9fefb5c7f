"""What all requests share: checking a body, finding its model, and naming the field that is wrong."""

import logging
import secrets
from collections import Counter
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Self, TypeVar

import pydantic_core
from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, PrivateAttr, ValidationError

from ovenbird import ContextOverflowError, Engine, InputError, ModelError, OptionError, TemplateError
from ovenbird.base.cancellation import checkpoint
from ovenbird.base.errors import ModelChangedError
from ovenbird.server import limits
from ovenbird.server.activity import CURRENT, Activity
from ovenbird.server.catalog import Catalog
from ovenbird.server.config import parse_duration
from ovenbird.server.errors import ApiError, Overflow
from ovenbird.server.salt import salt_of
from ovenbird.server.served import Served

log = logging.getLogger(__name__)

_T = TypeVar("_T")

Json = dict[str, Any]
Answer = AsyncGenerator[Json, None]
# Checking stops at a list's first bad item: an error for each of millions would fill the memory.
List = Annotated[list[_T], Field(fail_fast=True)]
TokenIds = List[Annotated[int, Field(ge=0, lt=2**31)]]
Texts = str | Annotated[TokenIds | List[str] | List[TokenIds], Field(min_length=1)]
Duration = Annotated[Any, BeforeValidator(parse_duration, float | str)]

_MAX_WARNINGS = 256
_TRIES = 3  # at a request whose model keeps changing
_SCANNED_BYTES = 1 << 20
_skipped: set[tuple[str, str]] = set()


class Shape(BaseModel):
    """An object inside a request. Clients send our own replies back with additions, so other keys are passed over."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False, extra="ignore")

    def model_post_init(self, context: Any) -> None:
        checkpoint()  # Without a call to Python, pydantic would hold the interpreter's lock until all is checked.


class Request(Shape):
    """One route's body, and how it is answered.

    A field that is not declared is ignored: in silence if it is `HARMLESS`, and otherwise with a warning. But those in
    `NEUTRAL` would change the answer, so they are refused unless they hold the value that turns them off.
    """

    HARMLESS: ClassVar[frozenset[str]] = frozenset()
    NEUTRAL: ClassVar[Mapping[str, Any]] = {}
    METHOD: ClassVar[str] = "POST"
    JOB: ClassVar[str]  # what the model has to be able to do
    INPUT: ClassVar[str]  # the field that holds the input

    model: str = ""
    keep_alive: Duration = None
    # These say whose request it is.
    cache_salt: str | None = None
    user: Any = None
    safety_identifier: Any = None
    metadata: Any = None

    _salt: str = PrivateAttr(salt_of())

    @classmethod
    def parse(cls, body: Any) -> Self:
        if not isinstance(body, dict):
            raise ApiError("the body must be a JSON object")
        fields = cls.declared_fields(body)
        try:
            request = cls.model_validate(fields)
        except ValidationError as error:
            raise explain(error, fields) from None
        request._salt = salt_of(request.cache_salt, request.user, request.safety_identifier, request.metadata)
        return request

    @classmethod
    def declared_fields(cls, body: Json, prefix: str = "") -> Json:
        """The part of `body` that is to be validated. `prefix` is the path to it, for messages."""
        declared = {field.alias or name for name, field in cls.model_fields.items()}
        fields = {}
        for name, value in body.items():
            if value is None or value == cls.NEUTRAL.get(name):
                continue
            if name in declared:
                is_whole = isinstance(value, float) and value.is_integer()  # pandas writes 4 as 4.0
                fields[name] = int(value) if is_whole else value
            elif name in cls.NEUTRAL:
                message = "this server cannot honour that field; leave it out"
                raise ApiError(message, field=prefix + name, code="unsupported_parameter")
            elif name not in cls.HARMLESS:
                skip("field", prefix + name)
        return fields

    @property
    def client_salt(self) -> str:
        """What keeps this client's prompts from the others."""
        return self._salt

    @property
    def job(self) -> str | None:
        return self.JOB

    @property
    def streams(self) -> bool:
        return getattr(self, "stream", False)

    @property
    def plain_type(self) -> str | None:
        """A media type, if the client wants the answer's `text` alone and no JSON."""
        return None

    async def answer(self, catalog: Catalog) -> Answer:
        """The events of a streamed answer, or else the one body. A bad request raises before the first.

        An empty event says that the request is accepted, where the dialect has nothing to send yet. If the model's file
        changes before the first event, the request starts again on the new one.
        """
        found = await catalog.find(self.model, self.job)
        activity = CURRENT.get() or Activity()
        activity.model = found.name
        salt = None if catalog.models.single_client else self.client_salt
        salted = replace(found, cache_salt=salt, activity=activity)
        has_begun = False
        for tries_left in reversed(range(_TRIES)):
            try:
                async with salted.in_use(self.keep_alive) as served, aclosing(self.respond(served)) as events:
                    async for event in events:
                        has_begun = True
                        with served.sending():
                            yield event
                return
            except ModelChangedError:
                if has_begun or not tries_left:
                    message = f"the file of {found.name} changed during the request; send it again"
                    raise ApiError(message, status=503, code="model_changed") from None
            except (ContextOverflowError, InputError, ModelError, OptionError, TemplateError) as error:
                raise self.blame(error) from None

    def respond(self, served: Served[Any]) -> Answer:
        """`answer`, once the model is loaded. It stays loaded until this ends."""
        raise NotImplementedError

    def heartbeat(self) -> Json | None:
        """An event that says nothing new, for a stream that has been silent for a while."""
        return None

    def field_for(self, setting: str) -> str | None:
        """The field of this request that gave one of the engine's settings or arguments."""
        return setting if setting in self.model_fields_set else None

    def blame(self, error: Exception) -> ApiError:
        """An error of the engine's, in terms of this request's fields."""
        match error:
            case ContextOverflowError():
                return Overflow(error, self.INPUT)
            case OptionError():
                return ApiError(str(error), field=self.field_for(error.field or ""))
            case InputError() | TemplateError():
                return ApiError(str(error), field=self.field_for(error.field or "") or self.INPUT)
            case ModelError():  # such as a bundle that is asked to embed
                return ApiError(str(error), field="model")
        return ApiError.of(error)


def parse_json(data: bytes) -> Any:
    """Unlike `json.loads`, this refuses NaN, half a surrogate pair, nesting beyond 200 levels and too many values."""
    _check_size(data)
    try:
        return pydantic_core.from_json(data, allow_inf_nan=False)
    except ValueError as error:
        raise ApiError(f"not valid JSON: {error}".replace("at line 1 column", "at column")) from None


def _check_size(data: bytes) -> None:
    """Count the marks outside strings. A value takes many times its text's memory, and parsing cannot be paused."""
    most = {"objects and arrays": limits.JSON_CONTAINERS, "keys": limits.JSON_KEYS, "values": limits.JSON_VALUES}
    counts: Counter[str] = Counter()
    in_string = 0
    escape = b""
    for start in range(0, len(data), _SCANNED_BYTES):
        checkpoint()
        piece = (escape + data[start : start + _SCANNED_BYTES]).replace(b"\\\\", b"").replace(b'\\"', b"")
        escape = b"\\" if piece.endswith(b"\\") else b""
        between_quotes = piece.split(b'"')
        marks = b"".join(between_quotes[in_string::2])
        in_string ^= (len(between_quotes) - 1) % 2
        counts["objects and arrays"] += marks.count(b"{") + marks.count(b"[")
        counts["keys"] += marks.count(b":")
        counts["values"] += marks.count(b",")
        for kind, limit in most.items():
            if counts[kind] > limit:
                raise ApiError(f"the JSON is over the limit of {limit:,} {kind}")


def listed(texts: Any) -> list[str | list[int]]:
    """`Texts` may be one text or several, each a string or token ids."""
    return [texts] if isinstance(texts, str) or isinstance(texts[0], int) else texts


def check_may_fit(characters: int, engine: Engine, what: str) -> None:
    """Refuse a hopeless text at once: tokenising megabytes, only to count them, takes seconds and gigabytes."""
    if characters > engine.context_length * limits.CHARACTERS_PER_TOKEN:
        sizes = f"has {characters:,} characters, and the context holds {engine.context_length:,} tokens"
        raise ContextOverflowError(f"{what} {sizes}; shorten it", context_length=engine.context_length)


def other_than(*kinds: str) -> AfterValidator:
    """For the `type` of a union's last member, which must not take in a damaged one of the others."""

    def check(kind: str) -> str:
        if kind in kinds:
            raise ValueError("it is of another type")
        return kind

    return AfterValidator(check)


def skip(kind: str, name: str) -> None:
    """Warn, once, of something in requests that has no effect."""
    key = (kind, name[:100])
    if key not in _skipped and len(_skipped) < _MAX_WARNINGS:
        _skipped.add(key)
        log.warning("requests have the %s %r, which is ignored", *key)


def filled(**fields: Any) -> Json:
    """Those of the fields that are not empty."""
    return {name: value for name, value in fields.items() if value}


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


def explain(error: ValidationError, body: Json) -> ApiError:
    """A union fails once per member. The client meant the one that got deepest, and whose `type` is not at fault."""
    failures = [(_path(failure, body), failure) for failure in error.errors(include_url=False)]
    other_types = {failure["loc"][:-1] for path, failure in failures if path[-1:] == ["type"]}
    first = failures[0][0][:1]
    path, _ = max(
        (pair for pair in failures if pair[0][:1] == first),
        key=lambda pair: (len(pair[0]), pair[1]["loc"][:-1] not in other_types),
    )
    field = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in path)[1:200]
    causes = dict.fromkeys(failure["msg"].removeprefix("Value error, ") for at, failure in failures if at == path)
    return ApiError(" or ".join(causes).replace(" or Input should be ", " or "), field=field or None)


def _path(failure: pydantic_core.ErrorDetails, body: Json) -> list[str | int]:
    """The keys and indices that lead to a failure, without the labels that pydantic gives to union members."""
    path: list[str | int] = []
    node: Any = body
    for step in failure["loc"]:
        if isinstance(step, int) or (isinstance(node, dict) and step in node):
            path.append(step)
            node = node[step]
    return [*path, failure["loc"][-1]] if failure["type"] == "missing" else path
