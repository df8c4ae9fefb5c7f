"""Results as JSON, and from that as Markdown tables and an SVG chart."""

import json
import platform
import statistics
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict
from importlib import metadata
from itertools import product
from pathlib import Path

from filelock import FileLock

from benchmarks.harness import Result
from benchmarks.models import FILES, TYPES
from ovenbird.base.files import atomic_path

PREFILL, DECODE, LONG_PROMPT = "Prefill, 512 tokens", "Decode, 64 tokens", "Prefill, 8,000 tokens"

_PEERS = {"llama.cpp": "#9aa3ad", "ik_llama.cpp": "#5b6670"}  # and their colours in the chart
_SUMMARY_FILES = (*(f"1B-{kind}" for kind in TYPES), "360M-F16")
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
    """Write the summary, the appendix and the chart beside the results. Returns both tables and the targets missed."""
    if not path.exists():
        raise SystemExit(f"{path} does not exist; run a race first")
    entries = list(json.loads(path.read_text("utf-8")).values())
    machines = dict.fromkeys(entry.pop("machine") for entry in entries)
    results = [Result(**entry) for entry in entries]
    works = list(dict.fromkeys([PREFILL, DECODE, LONG_PROMPT, *(result.work for result in results)]))
    results.sort(key=lambda result: (works.index(result.work), (*FILES, result.file).index(result.file)))
    summarised = [result for result in results if result.work in (PREFILL, DECODE) and result.file in _SUMMARY_FILES]

    summary = _table(("Work", "Model", "Ovenbird", *(f"Over {peer}" for peer in _PEERS)), _summary_rows(summarised))
    appendix = _table(_HEADER, [*_mean_rows(results), *map(cells, results)])
    appendix += "".join(f"\n{machine}\n" for machine in machines)
    path.with_name(f"{path.stem}-summary.md").write_text(summary, "utf-8")
    path.with_suffix(".md").write_text(appendix, "utf-8")
    if summarised:
        _draw(summarised, path.with_suffix(".svg"))
    missed = [f"{r.work}, {r.file}, against {r.peer_name} {verdict(r)}\n" for r in results if not r.met]
    return "\n".join([summary, appendix, "".join(missed)])


def cells(result: Result) -> tuple[str, ...]:
    def figure(value: float) -> str:
        digits = 3 if abs(value - 1) < 0.02 or value < 0.05 else 2
        return f"{value:+.1f} {result.unit}" if result.difference else f"{value:.{digits}f}x"

    def median(values: list[float]) -> str:
        value = statistics.median(values)
        return f"{value:,.{0 if value >= 1000 else 1 if value >= 20 else 2}f} {result.unit}".rstrip()

    spread = f" ({figure(min(result.figures))} to {figure(max(result.figures))})" if len(result.figures) > 1 else ""
    notes = [result.note] if result.note else []
    if len(result.ours) < 5 and result.unit and not result.exact:
        notes.append(f"{len(result.ours)} of 5 rounds")
    return (
        result.work,
        result.file,
        median(result.ours),
        f"{result.peer_name}: {median(result.peer)}",
        f"**{figure(result.figure)}**{spread}",
        "; ".join(notes),
    )


def verdict(result: Result) -> str:
    """Whether the race's own target is met. That is for developers, and is not published."""
    bounds = (("at least", result.at_least), ("at most", result.at_most))
    unit = f" {result.unit}" if result.difference else "x"
    target = " and ".join(f"{words} {bound:g}{unit}" for words, bound in bounds if bound is not None)
    return target and f"({target}: {'met' if result.met else 'MISSED'})"


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "".join(f"| {' | '.join(row)} |\n" for row in (header, ["---"] * len(header), *rows))


def _by_peer(results: list[Result]) -> dict[tuple[str, str], dict[str, Result]]:
    races: dict[tuple[str, str], dict[str, Result]] = {}
    for result in results:
        races.setdefault((result.work, result.file), {})[result.peer_name] = result
    return races


def _our_speed(peers: dict[str, Result]) -> float:
    return statistics.median(speed for result in peers.values() for speed in result.ours)


def _summary_rows(results: list[Result]) -> Iterator[list[str]]:
    for (work, file), peers in _by_peer(results).items():
        ratios = [f"**{peers[name].figure:.2f}x**" if name in peers else "" for name in _PEERS]
        yield [work, file, f"{_our_speed(peers):.1f} tok/s", *ratios]


def _mean_rows(results: list[Result]) -> Iterator[tuple[str, ...]]:
    ratios = {(result.work, result.file, result.peer_name): result.figure for result in results}
    for work, size, peer in product((PREFILL, DECODE), ("360M", "1B"), _PEERS):
        keys = [(work, f"{size}-{kind}", peer) for kind in TYPES]
        if all(key in ratios for key in keys):
            mean = statistics.geometric_mean(ratios[key] for key in keys)
            yield work, f"{size}, geometric mean", "", peer, f"**{mean:.2f}x**", f"of {', '.join(TYPES)}"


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
        files = list(dict.fromkeys(result.file for result in results))
        figure = Figure((9, 1.2 + 0.65 * len(files)), layout="constrained")
        for axes, work in zip(figure.subplots(1, 2, sharey=True), (PREFILL, DECODE), strict=True):
            races = {files.index(file): peers for (each, file), peers in _by_peer(results).items() if each == work}
            ours = [_our_speed(peers) for peers in races.values()]
            bars = axes.barh([row - 0.27 for row in races], ours, 0.25, color="#c2571a", label="Ovenbird")
            axes.bar_label(bars, fmt="%.0f", padding=3)
            for place, (name, colour) in enumerate(reversed(_PEERS.items())):
                # The machine's speed drifts between races, so a peer's bar is ours over the measured ratio.
                speeds = {row: _our_speed(peers) / peers[name].figure for row, peers in races.items() if name in peers}
                rows = [row + 0.27 * place for row in speeds]
                bars = axes.barh(rows, list(speeds.values()), 0.25, color=colour, label=name)
                axes.bar_label(bars, fmt="%.0f", padding=3)
            axes.set(title=work, xlabel="tokens per second", yticks=range(len(files)), yticklabels=files)
            axes.margins(x=0.12)
            axes.spines[["top", "right"]].set_visible(False)
        axes.invert_yaxis()
        figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
        figure.savefig(path, metadata={"Date": None, "Creator": None})
