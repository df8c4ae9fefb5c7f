"""A graph's first run happens in a process of its own, since LiteRT can crash on a damaged one."""

import json
import logging
import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from ovenbird.base.errors import ModelError
from ovenbird.litert.backend.native import NativeGraph
from ovenbird.litert.formats.sections import Section


def try_out(section: Section, keys: Sequence[str], threads: int, files: Sequence[Path] = ()) -> None:
    """Compile the graph and run each of these signatures once.

    `files` are a copy of the graph, and the place for its packed weights. Without them the graph is piped.
    """
    request = json.dumps({"keys": keys, "threads": threads, "files": [str(file) for file in files]})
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


def main(request: str) -> None:
    _run(**json.loads(request))


def _run(keys: Sequence[str], threads: int, files: Sequence[str]) -> None:
    logging.basicConfig(level=logging.DEBUG, format="%(message)s")  # LiteRT's own lines, for the parent to quote
    try:
        source, packed = (Path(files[0]), Path(files[1])) if files else (sys.stdin.buffer.read(), None)
        graph = NativeGraph(source, packed, threads)
        for key in keys:
            graph.bind(key).run()
    except (RuntimeError, TypeError, ValueError) as error:
        sys.exit(f"ERROR: {error}")


if __name__ == "__main__":
    main(sys.argv[1])
