"""`ovenbird bench`: speed as a caller sees it, beside what the machine could do at best."""

import math
import random
import statistics
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Annotated, Any

import typer

import ovenbird
from ovenbird.base.errors import OptionError
from ovenbird.cli.flags import ENGINE, JsonFlag, ModelArgument, with_flags, without
from ovenbird.cli.terminal import note, show, show_json, show_table

if TYPE_CHECKING:
    from ovenbird.engine import Engine
    from ovenbird.graph import Graph

Report = dict[str, Any]

_PHASES = ("prefill", "decode")
_OUTSIDE = "outside kernels"


@with_flags(options=without(ENGINE, "chat_template", "draft"))
def bench(
    model: ModelArgument,
    prompt_tokens: Annotated[int, typer.Option(min=1, metavar="N", help="The tokens to prefill.")] = 512,
    max_tokens: Annotated[int, typer.Option(min=1, metavar="N", help="The tokens to decode after them.")] = 64,
    rounds: Annotated[int, typer.Option(min=1, max=100, metavar="N", help="The median is shown.")] = 5,
    profile: Annotated[bool, typer.Option("--profile", help="Add a round that times each kind of op.")] = False,
    as_json: JsonFlag = False,
    *,
    options: dict[str, Any],
) -> None:
    """Measure prefill and decode speed, sampling included."""
    from ovenbird.base.options import Options

    checked = Options(**options)
    lengths = (prompt_tokens, max_tokens)
    with ovenbird.Engine(model, draft="off", **options) as engine:  # A random prompt's reply repeats itself.
        if (needed := prompt_tokens + max_tokens + 1) > engine.context_length:
            context = f"the context has {engine.context_length:,}"
            raise OptionError(f"--prompt-tokens and --max-tokens need {needed:,} tokens, and {context}; lower them")
        report: Report = {"model": engine.name, "device": checked.device, "threads": checked.thread_count}
        report |= {"load_seconds": engine.startup.load, "compile_seconds": engine.startup.compile}
        report |= _measure(engine, lengths, rounds)
        if profile:
            engine.profile(True)
            for phase, seconds in zip(_PHASES, _round(engine, lengths, rounds + 1), strict=True):
                ops = dict(sorted(engine.profile(phase != _PHASES[-1]).items(), key=lambda item: -item[1]))
                report[phase]["profile_seconds"] = ops | {_OUTSIDE: seconds - sum(ops.values())}
    if checked.device.lower() in ("cpu", "openvino", "openvino:cpu"):
        from ovenbird.backends.cpu.limits import measure_machine

        _add_shares(report, engine.graph, *measure_machine(checked.thread_count, checked), "integer")
    elif checked.backend == "gpu":
        from ovenbird.backends.gpu.limits import measure_device

        _add_shares(report, engine.graph, *measure_device(checked), "float")
    (show_json if as_json else _show_report)(report)


def _measure(engine: "Engine", lengths: tuple[int, int], rounds: int) -> Report:
    list(_round(engine, (min(lengths[0], 32), min(lengths[1], 4)), 0))  # to warm up
    speeds = []
    for number in range(1, rounds + 1):
        speeds.append([n / seconds for n, seconds in zip(lengths, _round(engine, lengths, number), strict=True)])
        note(f"round {number} of {rounds}: prefill {speeds[-1][0]:,.1f}, decode {speeds[-1][1]:,.1f} tokens/s")
    return {
        phase: {"tokens": length, "tokens_per_second": statistics.median(found), "rounds": list(found)}
        for phase, length, found in zip(_PHASES, lengths, zip(*speeds, strict=True), strict=True)
    }


def _round(engine: "Engine", lengths: tuple[int, int], number: int) -> Iterator[float]:
    """The seconds of each phase. The prompt's first token is the round's number, so that no prefix is reused."""
    tokens = range(engine.vocabulary_size)
    with engine.session(seed=number, ignore_eos=True) as session:
        session.add_query_chunk(
            [tokens[number % len(tokens)], *random.Random(number).choices(tokens, k=lengths[0] - 1)]
        )
        yield _seconds(lambda: session.predict(max_tokens=1))
        yield _seconds(lambda: session.predict(max_tokens=lengths[1]))


def _seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def _add_shares(report: Report, graph: "Graph | None", bandwidth: float, peak: float, arithmetic: str) -> None:
    report["machine"] = {"read_bytes_per_second": bandwidth, f"{arithmetic}_operations_per_second": peak}
    if graph is None:
        return
    for phase in _PHASES:
        result = report[phase]
        step = result["tokens"] if phase == "prefill" else 1
        read, operations = (amount / step * result["tokens_per_second"] for amount in step_cost(graph, step))
        result |= {"bytes_per_second": read, "share_of_bandwidth": read / bandwidth}
        result |= {"operations_per_second": operations, f"share_of_{arithmetic}_peak": operations / peak}


def step_cost(graph: "Graph", tokens: int) -> tuple[float, float]:
    """The bytes of weights that a step with one output must read, and the operations of its products with them."""
    from ovenbird.formats.quants import loaded_bytes
    from ovenbird.graph import Axis, ops

    read = operations = 0.0
    for node in graph.nodes:
        if isinstance(node.op, ops.MulMat | ops.MulMatId) and isinstance(matrix := node.inputs[0].op, ops.Weight):
            rows = tokens if node.dynamic_axis is Axis.TOKENS else 1
            used = rows * node.row_size * matrix.tensor.shape[-1]
            operations += 2 * used
            read += loaded_bytes(matrix.tensor) * min(used / math.prod(matrix.tensor.shape), 1)  # the chosen experts
    return read, operations


def _show_report(report: Report) -> None:
    start = f"load {report['load_seconds']:.2f} s, compile {report['compile_seconds']:.2f} s"
    show(f"{report['model']} on {report['device']}, {report['threads']} threads; {start}")
    arithmetic = "float" if report["device"].startswith("gpu") else "integer"
    if machine := report.get("machine"):
        bandwidth, peak = (limit / 1e9 for limit in machine.values())
        show(f"this machine reads {bandwidth:.1f} GB/s and peaks at {peak:,.0f} {arithmetic} GOP/s")
    header = ["", "tokens", "tokens/s"]
    rows = [[phase, report[phase]["tokens"], f"{report[phase]['tokens_per_second']:,.1f}"] for phase in _PHASES]
    if "bytes_per_second" in report["decode"]:
        header += ["weights GB/s", "of bandwidth", "GOP/s", "of peak"]
        for row, result in zip(rows, map(report.__getitem__, _PHASES), strict=True):
            row += [f"{result['bytes_per_second'] / 1e9:.1f}", f"{result['share_of_bandwidth']:.0%}"]
            row += [f"{result['operations_per_second'] / 1e9:.1f}", f"{result[f'share_of_{arithmetic}_peak']:.0%}"]
    show()
    show_table(header, rows, numbers=range(1, len(header)))
    for phase in _PHASES:
        if ops := report[phase].get("profile_seconds"):
            total = sum(ops.values())
            tokens = report[phase]["tokens"]
            show()
            times = [(op, f"{1000 * seconds / tokens:.3f}", f"{seconds / total:.1%}") for op, seconds in ops.items()]
            show_table((phase, "ms per token", "share"), times, numbers=(1, 2))
