"""What all requests share: checking a body, and naming the field that is wrong."""

import re
import secrets
from abc import abstractmethod
from collections.abc import AsyncGenerator, Iterator, Mapping
from contextlib import contextmanager
from typing import Annotated, Any, ClassVar, Self, TypeVar

import pydantic_core
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from ovenbird import ContextOverflowError, Engine, InputError, ModelError, OptionError, TemplateError
from ovenbird.server import limits
from ovenbird.server.catalog import Catalog
from ovenbird.server.errors import ApiError

_T = TypeVar("_T")

Json = dict[str, Any]
Answer = AsyncGenerator[Json, None]
# Checking stops at a list's first bad item: an error for each of millions would fill the memory.
List = Annotated[list[_T], Field(fail_fast=True)]
TokenIds = List[Annotated[int, Field(ge=0, lt=2**31)]]
Texts = str | Annotated[TokenIds | List[str] | List[TokenIds], Field(min_length=1)]


class Shape(BaseModel):
    """An object inside a request. Clients send our own replies back with additions, so other keys are passed over."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False, extra="ignore")


class Request(Shape):
    """A field that is not declared is refused, unless it is listed as harmless or holds its neutral value."""

    model_config = ConfigDict(extra="forbid")

    HARMLESS: ClassVar[frozenset[str]] = frozenset({"user"})
    NEUTRAL: ClassVar[Mapping[str, Any]] = {}
    INPUT: ClassVar[str]  # the field that holds the input

    model: str = ""

    @classmethod
    def parse(cls, body: Any) -> Self:
        if not isinstance(body, dict):
            raise ApiError("the body must be a JSON object")
        fields = {
            name: int(value) if isinstance(value, float) and value.is_integer() else value  # pandas writes 4 as 4.0
            for name, value in body.items()
            if value is not None and value != cls.NEUTRAL.get(name) and name not in cls.HARMLESS
        }
        known = cls.model_fields
        for name in fields:  # pydantic would list every one of a million unknown fields
            if name not in known:
                message = "this server cannot honour that field; leave it out"
                raise ApiError(message, param=name[:200], code="unsupported_parameter")
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            raise _explain(error, fields) from None

    @property
    def streams(self) -> bool:
        return getattr(self, "stream", False)

    @property
    def plain_type(self) -> str | None:
        """A media type, if the client wants the answer's `text` alone and no JSON."""
        return None

    @abstractmethod
    def answer(self, catalog: Catalog) -> Answer:
        """The events of a streamed answer, or else the one body. A bad request raises before the first."""

    @contextmanager
    def naming_fields(self, renamed: Mapping[str, str] = {}) -> Iterator[None]:
        """Report the engine's refusals against a field. `renamed` maps settings to fields of another name."""
        try:
            yield
        except ContextOverflowError as error:
            raise ApiError(str(error), param=self.INPUT, code="context_length_exceeded") from None
        except (InputError, TemplateError) as error:
            raise ApiError(str(error), param=self.INPUT) from None
        except ModelError as error:  # such as a bundle that is asked to embed
            raise ApiError(str(error), param="model") from None
        except OptionError as error:
            mentioned = (name for word in re.findall(r"\w+", str(error)) for name in (renamed.get(word), word))
            param = next((name for name in mentioned if name in self.model_fields_set), None)
            raise ApiError(str(error), param=param) from None


def parse_json(data: bytes | str) -> Any:
    """Unlike `json.loads`, this refuses NaN, half a surrogate pair and nesting beyond 200 levels."""
    try:
        return pydantic_core.from_json(data, allow_inf_nan=False)
    except ValueError as error:
        raise ApiError(f"not valid JSON: {error}".replace("at line 1 column", "at column")) from None


def listed(texts: Any) -> list[str | list[int]]:
    """`Texts` may be one text or several, each a string or token ids."""
    return [texts] if isinstance(texts, str) or isinstance(texts[0], int) else texts


def check_may_fit(characters: int, engine: Engine, what: str) -> None:
    """Refuse a hopeless text at once: tokenising megabytes, only to count them, takes seconds and gigabytes."""
    if characters > engine.context_length * limits.CHARACTERS_PER_TOKEN:
        sizes = f"has {characters:,} characters, and the context holds {engine.context_length:,} tokens"
        raise ContextOverflowError(f"{what} {sizes}; shorten it")


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


def _explain(error: ValidationError, body: Json) -> ApiError:
    """A union fails once per member. The client meant the one that got deepest, and whose `type` is not at fault."""
    failures = [(_path(failure, body), failure) for failure in error.errors(include_url=False)]
    other_types = {failure["loc"][:-1] for path, failure in failures if path[-1:] == ["type"]}
    field = failures[0][0][:1]
    path, _ = max(
        (pair for pair in failures if pair[0][:1] == field),
        key=lambda pair: (len(pair[0]), pair[1]["loc"][:-1] not in other_types),
    )
    param = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in path)[1:200]
    causes = dict.fromkeys(failure["msg"].removeprefix("Value error, ") for at, failure in failures if at == path)
    return ApiError(" or ".join(causes).replace(" or Input should be ", " or "), param=param or None)


def _path(failure: pydantic_core.ErrorDetails, body: Json) -> list[str | int]:
    """The keys and indices that lead to a failure, without the labels that pydantic gives to union members."""
    path: list[str | int] = []
    node: Any = body
    for step in failure["loc"]:
        if isinstance(step, int) or (isinstance(node, dict) and step in node):
            path.append(step)
            node = node[step]
    return [*path, failure["loc"][-1]] if failure["type"] == "missing" else path
