"""ik_llama.cpp as the peer, through its own `llama-bench`, which times neither loading nor sampling."""

import re
import subprocess
from dataclasses import dataclass
from pathlib import Path

NAME = "ik_llama.cpp"


@dataclass(frozen=True)
class IkLlama:
    """One way to run the peer on a model. `repack` is its `-rtr`: interleaving the weights as they are loaded."""

    program: Path
    model: Path
    threads: int
    repack: bool

    @property
    def note(self) -> str:
        return f"`-rtr {self.repack:d}`"

    def round(self, prompt: int, reply: int) -> tuple[float, float]:
        """The speeds of a prefill and of the decode after it. The first is in the log: it is what `-p` would report."""
        options = ["-m", self.model, "-t", self.threads, "-fa", 1, "-rtr", int(self.repack), "-r", 1, "-o", "json"]
        options += ["-v", "-p", 0, "-n", 0, "-gp", f"{prompt},{reply}"]
        done = subprocess.run(
            [self.program, *map(str, options)], capture_output=True, text=True, errors="replace", check=False
        )
        if done.returncode:
            raise RuntimeError(f"{self.program} failed with status {done.returncode}:\n{done.stderr[-2000:]}")
        log = done.stdout + done.stderr
        ((milliseconds, tokens),) = re.findall(r"prompt eval time = +([\d.]+) ms / +(\d+) tokens", log)
        assert int(tokens) == prompt
        (decode,) = re.findall(r'"avg_ts": ([\d.]+)', log)
        return 1000 * prompt / float(milliseconds), float(decode)


def settings(program: Path | None, model: Path, threads: int) -> list[IkLlama]:
    """Without repacking, and with it."""
    if program is None:
        raise SystemExit(f"this race needs --ik, the path of the llama-bench of {NAME}")
    return [IkLlama(program, model, threads, repack) for repack in (False, True)]
