"""Commands that look inside a model's graph."""

import zlib
from fnmatch import fnmatchcase
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from ovenbird.base.errors import DeviceError, InputError, ModelError, OptionError
from ovenbird.base.files import atomic_path
from ovenbird.cli.flags import ENGINE, ModelArgument, with_flags, without
from ovenbird.cli.terminal import note, show, show_table

if TYPE_CHECKING:
    from ovenbird.base.options import Options
    from ovenbird.graph import Graph
    from ovenbird.loading.model import Model

_FLAGS = without(ENGINE, "chat_template", "draft")
_PROMPT = "The quick brown fox jumps over the lazy dog."
_MAX_TOKENS = 512  # every tensor that is read stays in memory

PromptArgument = Annotated[str, typer.Argument(metavar="[PROMPT]", help="Raw text to run the graph on.")]


@with_flags(options=without(_FLAGS, "offload_layers"))
def graph(
    model: ModelArgument,
    form: Annotated[Literal["text", "dot", "ir"], typer.Option("--format", help="ir is OpenVINO's.")] = "text",
    passes: Annotated[bool, typer.Option(help="Show the graph after the device's passes, or before them.")] = True,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="A file to write; ir needs a .xml.")] = None,
    *,
    options: dict[str, Any],
) -> None:
    """Show a model's graph as text, DOT or OpenVINO IR."""
    from ovenbird.backends import find_backend
    from ovenbird.base.options import Options
    from ovenbird.graph import to_dot, to_text
    from ovenbird.graph.rewrite import rewrite

    if form == "ir":
        options.setdefault("device", "openvino")
    chosen = Options(**options)
    if form == "ir" and not (output and output.suffix == ".xml" and chosen.backend == "openvino"):
        raise OptionError("--format ir needs --output FILE.xml, and takes OpenVINO devices only")
    loaded, shown = _load(model, chosen)
    if passes:
        applied = find_backend(chosen).passes(chosen)
        note(f"passes for {chosen.device}: {', '.join(one.name for one in applied) or 'none'}")
        shown = rewrite(shown, applied)
    if output and form == "ir":
        from ovenbird.backends.openvino.program import save_ir

        save_ir(shown, chosen, loaded.context_length, output)
        return
    text = to_dot(shown) if form == "dot" else to_text(shown)
    if output is None:
        show(text, end="")
        return
    with atomic_path(output) as partial:
        partial.write_text(text, "utf-8")


@with_flags(options=_FLAGS)
def trace(
    model: ModelArgument,
    prompt: PromptArgument = _PROMPT,
    tensor: Annotated[
        list[str] | None,
        typer.Option(
            metavar="PATTERN", help="A name ('blk.*.out'), op or %number; may be repeated. Default: all names."
        ),
    ] = None,
    save: Annotated[Path | None, typer.Option(metavar="FILE.npz", help="Also write the tensors' values.")] = None,
    *,
    options: dict[str, Any],
) -> None:
    """Run a prompt, and show a checksum and the range of named tensors."""
    import numpy as np

    from ovenbird.backends.standalone import run_graph
    from ovenbird.base.options import Options

    loaded, whole = _load(model, Options(**options))
    computed = {f"%{number}": node for number, node in enumerate(whole.nodes) if node.inputs}
    picked = set()
    for pattern in tensor or ["?*"]:
        labels = {key: (key, node.op.name, node.name) if tensor else (node.name,) for key, node in computed.items()}
        if not (found := [key for key in computed if any(fnmatchcase(label, pattern) for label in labels[key])]):
            raise OptionError(f"--tensor {pattern!r} matches nothing; `ovenbird graph --no-passes` lists the nodes")
        picked.update(found)
    nodes = {key: node for key, node in computed.items() if key in picked}
    values = run_graph(nodes, tokens=_tokens(loaded, prompt), **options)
    rows = []
    for key, x in values.items():
        figures = (f"{figure:.6g}" for figure in (x.min(), x.max(), x.mean(), np.linalg.norm(x)))
        rows.append((key, nodes[key].name or nodes[key].op.name, list(x.shape), f"{zlib.crc32(x.data):08x}", *figures))
    show_table(("node", "name", "shape", "crc32", "min", "max", "mean", "norm"), rows, numbers=range(4, 8))
    if save:
        with atomic_path(save) as partial, partial.open("wb") as file:
            np.savez(file, allow_pickle=False, **{nodes[key].name or key: x for key, x in values.items()})


@with_flags(options=_FLAGS)
def compare(
    model: ModelArgument,
    prompt: PromptArgument = _PROMPT,
    tolerance: Annotated[
        float | None, typer.Option(min=1e-12, help="Relative error. Default: 0.005, and 0.05 for quantised products.")
    ] = None,
    *,
    options: dict[str, Any],
) -> None:
    """Find the first node at which a device leaves the reference backend."""
    from ovenbird.backends import comparison
    from ovenbird.base.options import Options

    chosen = Options(**options)
    loaded, whole = _load(model, chosen)
    worst: dict[str, float] = {}
    for verdict in comparison.compare(whole, _tokens(loaded, prompt), tolerance, **options):
        node = verdict.node
        kind = "the outputs, with ops fused" if verdict.fused else node.op.name
        if verdict.departs:
            place = f"%{verdict.number} = {node.op.name}({', '.join(map(repr, node.inputs))})"
            if node.layer is not None:
                place += f" in layer {node.layer}"
            if verdict.fused:
                place += ", only when ops are fused"
            sizes = f"its error is {verdict.error:.3g}, and the tolerance {verdict.tolerance:g}"
            raise DeviceError(f"{chosen.device} leaves reference at {place}: {sizes}")
        worst[kind] = max(worst.get(kind, 0), verdict.error)
    show_table(("op", "largest error"), [(kind, f"{error:.1e}") for kind, error in worst.items()], numbers=[1])
    show(f"{chosen.device} agrees with reference at every node")


def _load(name: str, options: "Options") -> tuple["Model", "Graph"]:
    from ovenbird.loading.readers import load_model

    model = load_model(name, options)
    if model.graph is None:
        raise ModelError(f"{name} is a bundle, whose graph only LiteRT reads; use a GGUF file or a checkpoint")
    return model, model.graph


def _tokens(model: "Model", prompt: str) -> list[int]:
    tokens = model.vocabulary.encode(prompt, add_bos=True)
    most = min(_MAX_TOKENS, model.context_length)
    if not 0 < len(tokens) <= most:
        raise InputError(f"the prompt has {len(tokens)} tokens; give one of 1 to {most}")
    return tokens
