"""JSON Schemas from Python's own descriptions of data: types and annotated functions."""

import functools
import inspect
import re
import typing
from collections.abc import Callable
from typing import Annotated, Any

from ovenbird.base.errors import OptionError

_PARAMETER_SECTION = re.compile(r"(Args|Arguments|Parameters|Params|Keyword Args|Keyword Arguments):?")
_OTHER_SECTION = re.compile(r"(Returns?|Yields?|Raises|Examples?|Notes?):?")
_GOOGLE_ENTRY = re.compile(r"(?P<name>\w+) *(\(.*?\))? *:(?P<text>.*)")
_SPHINX_ENTRY = re.compile(r":param (.* )?(?P<name>\w+):(?P<text>.*)")


def is_type(value: object) -> bool:
    """Whether it is a class or another annotation, such as `Literal["a"]`, `list[Point]` or a `type` alias."""
    is_alias = type(value).__name__ == "TypeAliasType"
    return isinstance(value, type | typing.NewType) or typing.get_origin(value) is not None or is_alias


def schema_of(model: Any) -> dict[str, Any]:
    """The JSON Schema of a pydantic class, a dataclass, a TypedDict, an Enum, a Literal, or a type made of these."""
    import pydantic

    try:
        if isinstance(model, type) and issubclass(model, pydantic.BaseModel):
            return model.model_json_schema()
        return pydantic.TypeAdapter(model).json_schema()
    except (pydantic.PydanticUserError, pydantic.PydanticUndefinedAnnotation) as error:
        name = f"the class {model.__name__}" if isinstance(model, type) else f"the type {model}"
        raise OptionError(f"{name} has no JSON Schema: {_first_line(error)}") from None


def tool_of(function: Callable[..., Any]) -> dict[str, Any]:
    """OpenAI's definition of a tool, from a function's name, signature and docstring, or from a pydantic class."""
    named = function.func if isinstance(function, functools.partial) else function
    name = getattr(named, "__name__", type(named).__name__)
    if isinstance(function, type):
        parameters = schema_of(function)
        description = parameters.pop("description", "")
    else:
        description, notes = _read_docstring(inspect.getdoc(named) or "")
        parameters = _parameters_of(function, name, notes)
    parameters.pop("title", None)
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


def _parameters_of(function: Callable[..., Any], name: str, notes: dict[str, str]) -> dict[str, Any]:
    import pydantic
    from pydantic.json_schema import GenerateJsonSchema

    class WithoutTitles(GenerateJsonSchema):
        """A schema generator that leaves out titles, which repeat a parameter's name and only lengthen the prompt."""

        ignored_warning_kinds = {"skipped-choice", "non-serializable-default"}  # noqa: RUF012

        def field_title_should_be_set(self, schema: Any) -> bool:
            return False

    try:
        fields: dict[str, Any] = {}
        for index, (parameter, annotation) in enumerate(_open_parameters(function)):
            # The name is an alias, since pydantic reserves field names such as `schema` and `_private`.
            naming = pydantic.Field(alias=parameter.name, description=_note(annotation) or notes.get(parameter.name))
            default = ... if parameter.default is parameter.empty else parameter.default
            kind, *metadata = typing.get_args(annotation) if _is_annotated(annotation) else [annotation]
            fields[f"field{index}"] = (Annotated[kind, naming, *metadata], default)
        return pydantic.create_model(name, **fields).model_json_schema(schema_generator=WithoutTitles)
    except (pydantic.PydanticUserError, NameError, TypeError, ValueError) as error:
        raise OptionError(f"the parameters of the function {name} have no JSON Schema: {_first_line(error)}") from None


def _open_parameters(function: Callable[..., Any]) -> list[tuple[inspect.Parameter, Any]]:
    """The parameters that a model is to fill in, each with its annotation evaluated."""
    bound: dict[str, Any] = {}
    signature = inspect.signature(function)
    if isinstance(function, functools.partial):
        bound = function.keywords
        function = function.func
    source = inspect.unwrap(function if inspect.isroutine(function) else type(function).__call__)
    parameters = [
        parameter
        for parameter in signature.parameters.values()
        if parameter.name not in bound and parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    ]

    def holder() -> None:
        """Carries these annotations alone: the result's type need not even be importable."""

    holder.__annotations__ = {each.name: each.annotation for each in parameters if each.annotation is not each.empty}
    hints = typing.get_type_hints(holder, getattr(source, "__globals__", {}), include_extras=True)
    return [(parameter, hints.get(parameter.name, Any)) for parameter in parameters]


def _is_annotated(annotation: Any) -> bool:
    return typing.get_origin(annotation) is Annotated


def _note(annotation: Any) -> str | None:
    """The description in `Annotated[int, "how many"]`."""
    metadata = annotation.__metadata__ if _is_annotated(annotation) else ()
    return next((item for item in metadata if isinstance(item, str)), None)


def _read_docstring(docstring: str) -> tuple[str, dict[str, str]]:
    """The function's description and those of its parameters, in Google's, NumPy's or Sphinx's style."""
    description: list[str] = []
    notes: dict[str, list[str]] = {}
    current = description  # where a line of plain text belongs
    in_parameters = is_numpy = False
    entry_indent = None
    for line in docstring.splitlines():
        text = line.strip()
        indent = len(line) - len(line.lstrip())
        if entry := _SPHINX_ENTRY.fullmatch(text):
            current = notes[entry["name"]] = [entry["text"]]
        elif not indent and (_PARAMETER_SECTION.fullmatch(text) or _OTHER_SECTION.fullmatch(text) or text[:1] == ":"):
            in_parameters = bool(_PARAMETER_SECTION.fullmatch(text))
            is_numpy = not text.endswith(":")
            entry_indent = None
            current = []
        elif in_parameters and text.strip("-") and (entry_indent is None or indent <= entry_indent):
            entry_indent = indent
            current = []
            if is_numpy:
                notes |= dict.fromkeys(re.findall(r"\w+", text.partition(":")[0]), current)
            elif entry := _GOOGLE_ENTRY.fullmatch(text):
                current = notes[entry["name"]] = [entry["text"]]
        else:
            current.append(line)
    return "\n".join(description).strip(), {name: " ".join(" ".join(lines).split()) for name, lines in notes.items()}


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0].partition(" Set `arbitrary")[0]
