"""A graph's first run happens in a process of its own, since LiteRT can crash on a damaged one."""

import json
import logging
import mmap
import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from ovenbird.base.errors import ModelError
from ovenbird.litert.backend.native import NativeGraph
from ovenbird.litert.backend.resizing import resize_graph
from ovenbird.litert.formats.tflite import FlatModel, Resize


def try_out(model: FlatModel, keys: Sequence[str], threads: int, files: Sequence[Path] = ()) -> None:
    """Compile the graph and run each of these signatures once.

    `files` are a copy of the graph, which is resized if need be, and the place for its packed weights. Without them
    the graph is piped.
    """
    section = model.section
    request = json.dumps({"keys": keys, "threads": threads, "files": list(map(str, files)), "resize": model.resize})
    command = [sys.executable, "-P", "-m", __name__, request]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))}
    try:
        result = subprocess.run(command, input=b"" if files else section.read(), capture_output=True, env=environment)
    except OSError as error:
        raise ModelError(f"{section.file.path}: cannot start a process to check its graph ({error})") from error
    if result.returncode:
        complaints = [line for line in result.stderr.decode(errors="replace").splitlines() if line.startswith("ERROR")]
        cause = complaints[0][:300] if complaints else f"it stopped with status {result.returncode}"
        raise ModelError(
            f"{section.file.path}: LiteRT cannot run the graph {section.name} ({cause}). The file is damaged, "
            "or needs more memory or a newer ai-edge-litert; download or export it again"
        )


def resized(content: bytes, resize: Resize | None) -> bytes:
    if resize is None:
        return content
    resize_graph(edited := bytearray(content), resize)
    return bytes(edited)


def main(request: str) -> None:
    _run(**json.loads(request))


def _run(keys: Sequence[str], threads: int, files: Sequence[str], resize: Sequence[int] | None) -> None:
    logging.basicConfig(level=logging.DEBUG, format="%(message)s")  # LiteRT's own lines, for the parent to quote
    try:
        if files:
            if resize:
                with Path(files[0]).open("r+b") as file:
                    resize_graph(mmap.mmap(file.fileno(), 0), Resize(*resize))
            graph = NativeGraph(Path(files[0]), Path(files[1]), threads)
        else:
            graph = NativeGraph(resized(sys.stdin.buffer.read(), Resize(*resize) if resize else None), None, threads)
        for key in keys:
            graph.bind(key).run()
    except (RuntimeError, TypeError, ValueError) as error:
        sys.exit(f"ERROR: {error}")


if __name__ == "__main__":
    main(sys.argv[1])
