"""The text of one compute shader, while it is being written."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from itertools import count

from ovenbird.backends.shared.buffers import Storage

GRID_WIDTH = 32768  # a dispatch has at most 65,535 workgroups a side, so longer ones are folded into rows of this many
SUBGROUPS = "subgroup"
FLOAT16 = "shader-f16"
OPTIONAL_FEATURES = frozenset({SUBGROUPS, FLOAT16})

_current: ContextVar["Shader"] = ContextVar("shader")
shader = _current.get


@dataclass
class Binding:
    """A storage buffer as a shader declares it: an array whose items have `item_type`."""

    name: str
    storage: Storage
    item_type: str
    written: bool = False


class Shader:
    """A shader with workgroups of `threads`. It may use these optional `features`."""

    def __init__(self, threads: int, features: frozenset[str]) -> None:
        self.threads = threads
        self.features = features
        self.uses_float16 = False
        self.bindings: dict[tuple[Storage, str], Binding] = {}
        self._numbers = count()
        self._builtins = {"local_invocation_index": "u32", "workgroup_id": "vec3<u32>"}
        self._declarations: list[str] = []
        self._lines: list[str] = []
        self._scopes: list[dict[str, str]] = [{}]  # in each open block, the names of the expressions computed there

    @contextmanager
    def writing(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)

    def name(self, prefix: str) -> str:
        return f"{prefix}{next(self._numbers)}"

    def line(self, text: str) -> None:
        self._lines.append("  " * len(self._scopes) + text)

    @contextmanager
    def block(self, opening: str) -> Iterator[None]:
        self.line(opening + " {")
        self._scopes.append({})
        yield
        self._scopes.pop()
        self.line("}")

    def let(self, expression: str, *, pure: bool = True) -> str:
        """A name for the expression's value. A `pure` one always has the same value, and so is computed once."""
        for scope in self._scopes:
            if expression in scope:
                return scope[expression]
        name = self.name("v")
        self.line(f"let {name} = {expression};")
        if pure:
            self._scopes[-1][expression] = name
        return name

    def builtin(self, name: str) -> str:
        self._builtins.setdefault(name, "u32")
        return name

    def declare(self, text: str) -> None:
        self._declarations.append(text)

    def bind(self, storage: Storage, item_type: str) -> Binding:
        if (storage, item_type) not in self.bindings:
            self.bindings[storage, item_type] = Binding(self.name("buffer"), storage, item_type)
        return self.bindings[storage, item_type]

    def source(self) -> str:
        lines = ["enable f16;"] if self.uses_float16 else []
        for number, binding in enumerate(self.bindings.values()):
            access = "read_write" if binding.written else "read"
            variable = f"{binding.name}: array<{binding.item_type}>"
            lines.append(f"@group(0) @binding({number}) var<storage, {access}> {variable};")
        parameters = ", ".join(f"@builtin({name}) {name}: {kind}" for name, kind in self._builtins.items())
        opening = f"@compute @workgroup_size({self.threads})\nfn main({parameters}) {{"
        return "\n".join([*lines, *self._declarations, opening, *self._lines, "}"])
