"""Everything that a program can have been written against, as JSON values."""

import dataclasses
import inspect
import re

import typer

import ovenbird
from ovenbird import graph
from ovenbird.base.options import Options
from ovenbird.cli.app import build_app
from ovenbird.server.catalog import Catalog
from ovenbird.server.config import Models
from ovenbird.server.dialects import FORM_ROUTES, JSON_ROUTES
from ovenbird.server.http.app import create_app
from ovenbird.server.http.metrics import Metrics
from tests.support import ROOT, fixture_path

MODEL = str(fixture_path("models/llama/model.gguf"))
_CONSTRUCTED = (ovenbird.Engine, ovenbird.Transcriber, graph.Graph)  # only the library makes a Session or a Tokenizer


def describe():
    return {
        "python": _python(),
        "options": _defaults(Options),
        "settings": _defaults(ovenbird.Settings),
        "commands": dict(_commands("ovenbird", typer.main.get_command(build_app()))),
        "routes": _routes(),
    }


def shown_in_the_manual(interface):
    """Only what the manual shows is a promise. An option's or a setting's name stands for its flag too."""
    manual = "\n".join(page.read_text("utf-8") for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")])
    words = set(re.findall(r"\w+", manual)) | set(re.findall(r"(?<![\w-])--?[\w-]+", manual))

    def is_shown(flag):
        return flag in words or flag.removeprefix("--").removeprefix("no-").replace("-", "_") in words

    return interface | {
        "python": {name: found for name, found in interface["python"].items() if re.split("[. ]", name)[-1] in words},
        "commands": {name: list(filter(is_shown, flags)) for name, flags in interface["commands"].items()},
    }


def _python():
    """The parameters of every public function, class and method. Other public names have None."""
    found = {}
    for module in (ovenbird, graph):
        for name in module.__all__:
            found |= _members(f"{module.__name__}.{name}", getattr(module, name))
    for name, op in vars(graph.ops).items():
        if inspect.isclass(op) and op.__module__ == graph.ops.__name__:
            found[f"ovenbird.graph.ops.{name}"] = _parameters(op)
    with ovenbird.Engine(MODEL) as engine:
        found |= {f"ovenbird.Engine.{name}": None for name in vars(engine) if not name.startswith("_")}
    return found


def _members(name, value):
    if not inspect.isclass(value):
        return {name: _parameters(value)}
    found = {name: _parameters(value)}
    own = [base for base in value.__mro__ if base.__module__.startswith("ovenbird")]
    found |= {f"{name} is a {base.__name__}": None for base in value.__mro__[1:] if issubclass(base, Exception)}
    for member in {member for base in own for member in vars(base) if not member.startswith("_")}:
        found[f"{name}.{member}"] = _parameters(getattr(value, member))
    return found


def _parameters(value):
    """Each is its name, its kind, and the `repr` of its default."""
    is_function = inspect.isfunction(value) or inspect.ismethod(value)
    if not (is_function or dataclasses.is_dataclass(value) or value in _CONSTRUCTED):
        return None
    return [
        [parameter.name, parameter.kind.name, None if parameter.default is parameter.empty else repr(parameter.default)]
        for parameter in inspect.signature(value).parameters.values()
    ]


def _defaults(kind):
    return {name: repr(value) for name, value in vars(kind()).items()}


def _commands(name, command):
    flags = [flag for p in command.params if p.param_type_name == "option" for flag in (*p.opts, *p.secondary_opts)]
    yield name, sorted(flags)
    for word, subcommand in getattr(command, "commands", {}).items():
        yield from _commands(f"{name} {word}", subcommand)


def _routes():
    """Every route, with the fields that its requests may have."""
    requests = JSON_ROUTES | FORM_ROUTES
    with Catalog(Models(model=MODEL)) as catalog:
        paths = create_app(catalog, Metrics(catalog)).openapi()["paths"]
    found = {f"{method.upper()} {path}": [] for path, methods in paths.items() for method in methods}
    for path, kind in requests.items():
        found[f"POST {path}"] = sorted({*kind.model_fields, *kind.HARMLESS, *kind.NEUTRAL})
    return found
