"""Results as JSON, and from that as a Markdown table."""

import json
import platform
import statistics
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import asdict
from importlib import metadata
from pathlib import Path

from filelock import FileLock

from benchmarks.harness import Result
from benchmarks.models import FILES
from ovenbird.base.files import atomic_path

_HEADER = ("Work", "Model", "Ovenbird", "Against", "Median (range)", "Notes")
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
    """Write the table beside the results. Returns it, and the targets that were missed."""
    if not path.exists():
        raise SystemExit(f"{path} does not exist; run a race first")
    entries = list(json.loads(path.read_text("utf-8")).values())
    machines = dict.fromkeys(entry.pop("machine") for entry in entries)
    results = [Result(**entry) for entry in entries]
    works = list(dict.fromkeys(result.work for result in results))
    results.sort(key=lambda result: (works.index(result.work), (*FILES, result.file).index(result.file)))
    table = _table(_HEADER, map(cells, results)) + "".join(f"\n{machine}\n" for machine in machines)
    path.with_suffix(".md").write_text(table, "utf-8")
    missed = [f"{r.work}, {r.file}, against {r.peer_name} {verdict(r)}\n" for r in results if not r.met]
    return "\n".join([table, "".join(missed)])


def cells(result: Result) -> tuple[str, ...]:
    def figure(value: float) -> str:
        digits = 3 if abs(value - 1) < 0.02 or value < 0.05 else 2
        return f"{value:+.1f} {result.unit}" if result.difference else f"{value:.{digits}f}x"

    def median(values: list[float]) -> str:
        value = statistics.median(values)
        return f"{value:,.{0 if value >= 1000 else 1 if value >= 20 else 2}f} {result.unit}".rstrip()

    spread = f" ({figure(min(result.figures))} to {figure(max(result.figures))})" if len(result.figures) > 1 else ""
    return (
        result.work,
        result.file,
        median(result.ours),
        f"{result.peer_name}: {median(result.peer)}",
        f"**{figure(result.figure)}**{spread}",
        result.note,
    )


def verdict(result: Result) -> str:
    """Whether the race's own target is met. That is for developers, and is not published."""
    bounds = (("at least", result.at_least), ("at most", result.at_most))
    unit = f" {result.unit}" if result.difference else "x"
    target = " and ".join(f"{words} {bound:g}{unit}" for words, bound in bounds if bound is not None)
    return target and f"({target}: {'met' if result.met else 'MISSED'})"


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "".join(f"| {' | '.join(row)} |\n" for row in (header, ["---"] * len(header), *rows))


def _machine(threads: int) -> str:
    processor = platform.processor() or platform.machine()
    versions = []
    with suppress(OSError, IndexError):
        processor = Path("/proc/cpuinfo").read_text().split("model name")[1].splitlines()[0].strip(":\t ")
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions.append(f"{package} {metadata.version(package)}")
    return f"{processor}, {threads} threads; {', '.join(versions)}"
