"""Results as JSON, and from that as a Markdown table and an SVG chart."""

import json
import platform
import statistics
from contextlib import suppress
from dataclasses import asdict
from importlib import metadata
from pathlib import Path

from filelock import FileLock

from benchmarks.harness import Result
from benchmarks.models import FILES, TYPES
from ovenbird.base.files import atomic_path

PREFILL, DECODE = "Prefill, 512 tokens", "Decode, 64 tokens"

_MEAN_TARGETS = {PREFILL: 1.8, DECODE: 1.3}
_HEADER = ("Work", "Model", "Ovenbird", "Against", "Median (range)", "Target", "Notes")
_PACKAGES = ("ovenbird", "llama-cpp-python", "llvmlite", "openvino")


def record(path: Path, result: Result, threads: int) -> None:
    """Add a result in place of any earlier one of the same race, so that races can be run one at a time."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_name(f".{path.name}.lock")):
        entries = json.loads(path.read_text("utf-8")) if path.exists() else {}
        entries[f"{result.work} / {result.file} / {result.peer_name}"] = {
            "machine": _machine(threads),
            **asdict(result),
        }
        with atomic_path(path) as partial:
            partial.write_text(json.dumps(entries, indent=1) + "\n", "utf-8")


def publish(path: Path) -> str:
    """Write the table and the chart beside the results, and return the table."""
    if not path.exists():
        raise SystemExit(f"{path} does not exist; run a race first")
    entries = list(json.loads(path.read_text("utf-8")).values())
    machines = dict.fromkeys(entry.pop("machine") for entry in entries)
    results = [Result(**entry) for entry in entries]
    works = list(dict.fromkeys([PREFILL, DECODE, *(result.work for result in results)]))
    results.sort(key=lambda result: (works.index(result.work), (*FILES, result.file).index(result.file)))
    rows = [_HEADER, ("---",) * len(_HEADER), *_mean_rows(results), *map(cells, results)]
    table = "".join(f"| {' | '.join(row)} |\n" for row in rows) + "".join(f"\n{machine}\n" for machine in machines)
    path.with_suffix(".md").write_text(table, "utf-8")
    if any(result.work in _MEAN_TARGETS for result in results):
        _draw(results, path.with_suffix(".svg"))
    return table


def cells(result: Result) -> tuple[str, ...]:
    def figure(value: float) -> str:
        return f"{value:+.1f} {result.unit}" if result.difference else f"{value:.{3 if abs(value - 1) < 0.02 else 2}f}x"

    def median(values: list[float]) -> str:
        value = statistics.median(values)
        return f"{value:,.{0 if value >= 1000 else 1 if value >= 20 else 2}f} {result.unit}".rstrip()

    spread = f" ({figure(min(result.figures))} to {figure(max(result.figures))})" if len(result.figures) > 1 else ""
    bounds = (("at least", result.at_least), ("at most", result.at_most))
    unit = f" {result.unit}" if result.difference else "x"
    target = " and ".join(f"{words} {bound:g}{unit}" for words, bound in bounds if bound is not None)
    too_few = len(result.ours) < 5 and result.unit != ""  # a figure with no unit, as perplexity, does not vary
    return (
        result.work,
        result.file,
        median(result.ours),
        f"{result.peer_name}: {median(result.peer)}",
        f"**{figure(result.figure)}**{spread}",
        target and _verdict(target, result.met),
        "; ".join(filter(None, [result.note, f"{len(result.ours)} of 5 rounds" * too_few])),
    )


def _verdict(target: str, met: bool) -> str:
    return f"{target}: {'met' if met else '**missed**'}"


def _mean_rows(results: list[Result]) -> list[tuple[str, ...]]:
    ratios = {(result.work, result.file): result.figure for result in results}
    rows = []
    for work, target in _MEAN_TARGETS.items():
        for size in ("360M", "1B"):
            with suppress(KeyError):  # a mean needs all its files
                mean = statistics.geometric_mean([ratios[work, f"{size}-{kind}"] for kind in TYPES])
                verdict = _verdict(f"at least {target}x", mean >= target)
                rows.append((work, f"{size}, geometric mean", "", "llama.cpp", f"**{mean:.2f}x**", verdict, ""))
    return rows


def _machine(threads: int) -> str:
    processor, versions = platform.processor() or platform.machine(), []
    with suppress(OSError, IndexError):
        processor = Path("/proc/cpuinfo").read_text().split("model name")[1].splitlines()[0].strip(":\t ")
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions.append(f"{package} {metadata.version(package)}")
    return f"{processor}, {threads} threads; {', '.join(versions)}"


def _draw(results: list[Result], path: Path) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "ovenbird", "font.size": 9}):
        files = list(dict.fromkeys(result.file for result in results if result.work in _MEAN_TARGETS))
        figure = Figure((9, 1.2 + 0.45 * len(files)), layout="constrained")
        for axes, work in zip(figure.subplots(1, 2, sharey=True), _MEAN_TARGETS, strict=True):
            shown = [result for result in results if result.work == work]
            rows = [files.index(result.file) for result in shown]
            ours, peer = ([statistics.median(getattr(result, side)) for result in shown] for side in ("ours", "peer"))
            bars = axes.barh([row - 0.2 for row in rows], ours, 0.38, color="#c2571a", label="Ovenbird")
            axes.barh([row + 0.2 for row in rows], peer, 0.38, color="#9aa3ad", label="llama.cpp")
            axes.bar_label(bars, [f"{result.figure:.2f}x" for result in shown], padding=3)
            axes.set(title=work, xlabel="tokens per second", yticks=range(len(files)), yticklabels=files)
            axes.margins(x=0.12)
            axes.spines[["top", "right"]].set_visible(False)
        axes.invert_yaxis()
        figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=2, frameon=False)
        figure.savefig(path, metadata={"Date": None, "Creator": None})
