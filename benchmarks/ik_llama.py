"""ik_llama.cpp as the peer, through its own `llama-bench`, which times neither loading nor sampling."""

import json
import subprocess
from dataclasses import dataclass
from pathlib import Path

NAME = "ik_llama.cpp"


@dataclass(frozen=True)
class IkLlama:
    """`repack` is its `-rtr`: interleaving the weights as they are loaded."""

    program: Path
    model: Path
    threads: int
    repack: bool

    @property
    def note(self) -> str:
        return f"`-rtr {self.repack:d}`"

    def prefill(self, prompt: int) -> float:
        return self._speeds("-p", prompt, "-n", 0)[0]

    def decode(self, prompt: int, reply: int) -> float:
        """The speed of the reply alone."""
        return self._speeds("-p", 0, "-n", 0, "-gp", f"{prompt},{reply}")[0]

    def trial(self) -> list[float]:
        """A short prefill and a short decode."""
        return self._speeds("-p", 256, "-n", 16)

    def _speeds(self, *tests: object) -> list[float]:
        options = ("-m", self.model, "-t", self.threads, "-fa", 1, "-rtr", int(self.repack), "-r", 1, "-o", "json")
        done = subprocess.run([self.program, *map(str, options + tests)], capture_output=True, text=True, check=False)
        if done.returncode:
            raise RuntimeError(f"{self.program} failed with status {done.returncode}:\n{done.stderr[-2000:]}")
        results, _ = json.JSONDecoder().raw_decode(done.stdout, done.stdout.index("[\n"))  # it logs there too
        return [result["avg_ts"] for result in results]


def best_settings(program: Path | None, model: Path, threads: int) -> tuple[IkLlama, IkLlama]:
    """The faster way to run it for prefill, and for decode."""
    if program is None:
        raise SystemExit(f"this race needs --ik, the path of the llama-bench of {NAME}")
    trials = {peer: peer.trial() for peer in (IkLlama(program, model, threads, repack) for repack in (False, True))}
    return max(trials, key=lambda peer: trials[peer][0]), max(trials, key=lambda peer: trials[peer][1])
