"""`ovenbird inspect` and `ovenbird devices`"""

import json
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from ovenbird.base.errors import DeviceError
from ovenbird.cli.flags import ENGINE, JsonFlag, ModelArgument, only, with_flags
from ovenbird.cli.terminal import note, readable_size, show, show_json, show_table

_MAX_LIST_LENGTH = 128  # enough for a value per layer
_SAMPLE = 8


@with_flags(options=only(ENGINE, "context_length", "cache_dir", "quantize"))
def inspect(model: ModelArgument, as_json: JsonFlag = False, *, options: dict[str, Any]) -> None:
    """Show a model's metadata and tensors, and whether it runs and fits here. No weights are downloaded."""
    from ovenbird.loading import pulling
    from ovenbird.loading.sources import resolve

    wanted = resolve(model)
    report = _plain(pulling.describe(wanted, wanted.options(options)))
    if as_json:
        show_json(report)
    elif "parameters" in report:
        _show_report(report)
    elif "download" in report:
        show_table((), _conclusions(report))
    else:
        _show_values(report)


def _plain(value: Any) -> Any:
    """The value as JSON can hold it."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, Sequence) and not isinstance(value, str):
        return [item if isinstance(item, str | int) else _plain(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def _readable(value: Any) -> str:
    """One line, with no character that a terminal would act on. A vocabulary shows its length and its start."""
    if isinstance(value, list):
        long = len(value) > _MAX_LIST_LENGTH
        items = ", ".join(map(_readable, value[:_SAMPLE] if long else value))
        return f"[{items}, ...] ({len(value):,} items)" if long else f"[{items}]"
    if isinstance(value, dict):
        return ", ".join(f"{_readable(key)}: {_readable(item)}" for key, item in value.items())
    if isinstance(value, str):
        return value if value.isprintable() and value.split() == [value] else repr(value)
    return f"{value:.7g}" if isinstance(value, float) else json.dumps(value)


def _show_values(values: Mapping[str, Any]) -> None:
    rows = []
    for key, value in values.items():
        records = isinstance(value, list) and value and isinstance(value[0], dict)
        rows += [(_readable(key), _readable(item)) for item in (value if records else [value])]
    show_table((), rows)


def _show_report(report: dict[str, Any]) -> None:
    _show_values(report["metadata"])
    tensors = report["tensors"]
    by_type = Counter[str]()
    for tensor in tensors:
        by_type[tensor["type"]] += tensor["bytes"]
    if tensors:
        show()
        rows = [(_readable(t["name"]), t["type"], t["shape"], readable_size(t["bytes"])) for t in tensors]
        show_table(("tensor", "type", "shape", "size"), rows, numbers=(3,))
    types = ", ".join(f"{name} {readable_size(size)}" for name, size in by_type.most_common())
    summary = [
        ("parameters", f"{report['parameters']:,} in {len(tensors):,} tensors"),
        ("stored", readable_size(by_type.total()) + (f" ({types})" if types else "")),
    ]
    if memory := report.get("memory"):
        full = f"{readable_size(memory['cache_at_context_length'])} at {memory['context_length']:,} tokens"
        summary += [
            ("weights in memory", readable_size(memory["weights"])),
            ("cache per session", f"{readable_size(memory['cache_per_token'])} per token as it is used, {full}"),
        ]
    show()
    show_table((), summary + _conclusions(report))


def _conclusions(report: dict[str, Any]) -> list[tuple[str, str]]:
    from ovenbird.loading.description import verdict

    download = (
        [("to download", f"{readable_size(report['download'])} for {report['name']}")] if "download" in report else []
    )
    return [*download, ("this model", verdict(report))]


def devices(as_json: JsonFlag = False) -> None:
    """List the values that --device can take on this machine."""
    from ovenbird.backends.cpu.compiler import host
    from ovenbird.base.host import usable_cores

    found = {
        "cpu": f"kernels compiled for {host()[1]}, {usable_cores()} threads (the default)",
        "reference": "plain NumPy: slow, for checking the others",
    }
    with suppress(DeviceError):  # wgpu has no wheel for this machine, or a driver crashes
        from ovenbird.backends.gpu import adapters as gpu

        found |= gpu.list_devices()
    missing = None
    try:
        from ovenbird.backends.openvino.devices import list_devices

        found |= list_devices()
    except DeviceError as error:  # OpenVINO is not installed, and the error says how to get it.
        missing = str(error)
    if as_json:
        show_json(found)
    else:
        show_table(("device", "description"), found.items())
        if missing:
            note(missing)
