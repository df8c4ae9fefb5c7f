"""A graph's first run happens in a process of its own, since LiteRT can crash on a damaged one."""

import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from ovenbird.base.errors import ModelError
from ovenbird.formats.litert.sections import Section


def try_out(section: Section, keys: Sequence[str], packed: Path | None, threads: int) -> None:
    """Compile the graph, leave its packed weights in `packed`, and run each of these signatures once."""
    command = [sys.executable, "-P", "-m", __name__, str(packed or ""), str(threads), *keys]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))}
    try:
        result = subprocess.run(command, input=section.verified(), capture_output=True, env=environment)
    except (OSError, ValueError) as error:
        raise ModelError(f"{section.file.path}: cannot start a process to check its graph ({error})") from error
    if result.returncode:
        complaints = [line for line in result.stderr.decode(errors="replace").splitlines() if line.startswith("ERROR")]
        cause = complaints[0][:300] if complaints else f"it stopped with status {result.returncode}"
        raise ModelError(
            f"{section.file.path}: LiteRT cannot run the graph {section.name} ({cause}). The file is damaged, "
            "or needs more memory or a newer ai-edge-litert; download or export it again"
        )


def _run(packed: str, threads: str, *keys: str) -> None:
    import logging

    from ovenbird.backends.litert.native import NativeGraph

    logging.basicConfig(level=logging.DEBUG, format="%(message)s")  # LiteRT's own lines, for the parent to quote
    try:
        graph = NativeGraph(sys.stdin.buffer.read(), Path(packed) if packed else None, int(threads))
        for key in keys:
            graph.bind(key).run()
    except (RuntimeError, TypeError, ValueError) as error:
        sys.exit(f"ERROR: {error}")


if __name__ == "__main__":
    _run(*sys.argv[1:])
