"""llama.cpp's own programs, which make the rival files and judge both sides'. What they make is kept between runs."""

import re
import subprocess
from dataclasses import dataclass
from pathlib import Path

from ovenbird.base.files import atomic_path

CONTEXT = 512


@dataclass(frozen=True)
class LlamaTools:
    """The programs in `programs`, at work on one unquantised `model`. Their files go beside it."""

    programs: Path
    model: Path
    calibration: Path
    judging: Path
    threads: int

    def quantize(self, target: Path, kind: str, *options: object) -> None:
        self._run("llama-quantize", *options, self.model, target, kind, self.threads)

    def rival(self, kind: str, *, calibrated: bool) -> Path:
        path = self._beside(f"{kind}{'-imatrix' * calibrated}.gguf")
        if not path.exists():
            options = ("--imatrix", self._importance_matrix()) if calibrated else ()
            with atomic_path(path) as partial:
                self.quantize(partial, kind, *options)
        return path

    def rival_divergence(self, kind: str, *, calibrated: bool) -> float:
        path = self.rival(kind, calibrated=calibrated)
        note = path.with_suffix(".divergence")
        if not note.exists():
            note.write_text(str(self.divergence(path)))
        return float(note.read_text())

    def divergence(self, file: Path) -> float:
        """The mean Kullback-Leibler divergence from the unquantised model on the judging text, in millinats."""
        logits = self._beside("logits")
        if not logits.exists():
            with atomic_path(logits) as partial:
                self._read("llama-perplexity", self.model, self.judging, "--kl-divergence-base", partial)
        log = self._read("llama-perplexity", file, self.judging, "--kl-divergence-base", logits, "--kl-divergence")
        (mean,) = re.findall(r"Mean +KLD: +([\d.]+)", log)
        return 1000 * float(mean)

    def _importance_matrix(self) -> Path:
        path = self._beside("imatrix.gguf")
        if not path.exists():
            with atomic_path(path) as partial:
                self._read("llama-imatrix", self.model, self.calibration, "--no-ppl", "--process-output", "-o", partial)
        return path

    def _beside(self, ending: str) -> Path:
        return self.model.with_name(f"{self.model.stem}-{ending}")

    def _read(self, program: str, model: Path, text: Path, *options: object) -> str:
        sizes = ("-c", CONTEXT, "-b", CONTEXT, "-t", self.threads, "-ngl", 0)
        return self._run(program, "-m", model, "-f", text, *sizes, *options)

    def _run(self, program: str, *arguments: object) -> str:
        command = [self.programs / program, *map(str, arguments)]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
        if done.returncode:
            raise RuntimeError(f"{program} failed with status {done.returncode}:\n{done.stderr[-2000:]}")
        return done.stdout + done.stderr
