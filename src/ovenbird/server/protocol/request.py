"""What all requests share: checking a body, and naming the field that is wrong."""

import re
import secrets
from abc import abstractmethod
from collections.abc import AsyncGenerator, Iterator, Mapping
from contextlib import contextmanager
from typing import Annotated, Any, ClassVar, Self, TypeVar

import pydantic_core
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from ovenbird.base.errors import ContextOverflowError, InputError, ModelError, OptionError, TemplateError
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
            name: value
            for name, value in body.items()
            if value is not None and value != cls.NEUTRAL.get(name) and name not in cls.HARMLESS
        }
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
        raise ApiError(f"not valid JSON: {error}") from None


def listed(texts: Any) -> list[str | list[int]]:
    """`Texts` may be one text or several, each a string or token ids."""
    return [texts] if isinstance(texts, str) or isinstance(texts[0], int) else texts


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


def _explain(error: ValidationError, body: Json) -> ApiError:
    """A union fails once per member. The member that got deepest into the body is the one the client meant."""
    failures = [(_path(failure, body), failure) for failure in error.errors(include_url=False)]
    field = failures[0][0][:1]
    path = max((path for path, _ in failures if path[:1] == field), key=len)
    found = [failure for other, failure in failures if other == path]
    param = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in path)[1:200]
    if found[0]["type"] == "extra_forbidden":
        return ApiError("this server cannot honour that field; leave it out", param=param, code="unsupported_parameter")
    causes = dict.fromkeys(failure["msg"].removeprefix("Value error, ") for failure in found)
    return ApiError(", or: ".join(causes), param=param or None)


def _path(failure: pydantic_core.ErrorDetails, body: Json) -> list[str | int]:
    """The keys and indices that lead to a failure, without the labels that pydantic gives to union members."""
    path: list[str | int] = []
    node: Any = body
    for step in failure["loc"]:
        if isinstance(step, int) or (isinstance(node, dict) and step in node):
            path.append(step)
            node = node[step]
    return [*path, failure["loc"][-1]] if failure["type"] == "missing" else path
