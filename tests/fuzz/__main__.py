"""Fuzzes one target with atheris: only an OvenbirdError may come out, with no hang or huge allocation.

A target's `run(choices, folder, device)` makes an input, uses it, and yields the name of each stage that it reaches.
Every input is tried on the reference device, and a sample of those that are "loaded" on the cpu device too.
"""

import argparse
import importlib
import logging
import os
import random
import resource
import shutil
import signal
import sys
import tempfile
import traceback
import warnings
from collections import Counter
from pathlib import Path

import atheris

ROOT = Path(__file__).parents[2]
SOURCE = ROOT / "src"
MAX_RESIDENT_MB, MAX_MAPPED_BYTES = 2048, 16 << 30
MAX_SECONDS_AN_INPUT = 30  # of CPU time, with the compilation of its kernels
MAX_CHOICES = 64
CPU_DEVICE_SHARE = 0.3  # of the time: each new shape compiles kernels


class Hang(BaseException):
    pass


def cpu_seconds():
    return sum(os.times()[:4])  # LiteRT's trial runs are child processes


class Campaign:
    def __init__(self, name, seconds):
        self.target, self.seconds = importlib.import_module(f"tests.fuzz.{name}"), seconds
        self.scratch = Path(tempfile.mkdtemp())
        self.counts, self.spent, self.findings, self.tried = Counter(), Counter(), set(), set()

    def __call__(self, data):
        data = data.ljust(MAX_CHOICES, b"\0")
        if any(data[:length] in self.tried for length in range(len(data) + 1)):
            return  # only bytes that the target never reads have changed
        self.counts["inputs"] += 1
        tenths = self.spent.total() // (self.seconds / 10)
        if "loaded" in self.attempt(data, "reference") and self.spent["cpu"] <= CPU_DEVICE_SHARE * self.spent.total():
            self.attempt(data, "cpu")
        if self.spent.total() >= self.seconds:
            self.end()
        if self.spent.total() // (self.seconds / 10) > tenths:
            self.report()

    def attempt(self, data, device):
        """The stages that the input reaches. An unexpected error is reported once for each line that raises one."""
        from ovenbird import OvenbirdError
        from tests.fuzz.choices import Choices

        started, choices, stages = cpu_seconds(), Choices(data), set()
        signal.setitimer(signal.ITIMER_PROF, MAX_SECONDS_AN_INPUT)
        try:
            stages.update(self.target.run(choices, self.scratch, device))
        except OvenbirdError:
            pass
        except (Exception, Hang) as error:
            where = traceback.extract_tb(error.__traceback__)[-1]
            if (finding := (type(error), where.filename, where.lineno)) not in self.findings:
                self.findings.add(finding)
                print(f"FINDING on {device}, --replay {choices.used.hex()}\n{traceback.format_exc()}", flush=True)
        signal.setitimer(signal.ITIMER_PROF, 0)
        self.tried.add(choices.used)
        self.spent[device] += cpu_seconds() - started
        self.counts.update(f"{stage} on {device}" for stage in stages)
        return stages

    def report(self):
        print(f"{self.spent.total():.0f} s of CPU, {len(self.findings)} findings, {dict(self.counts)}", flush=True)

    def end(self):
        self.report()
        shutil.rmtree(self.scratch)
        os._exit(bool(self.findings))  # libFuzzer has no other way out


def _hang(*_):
    raise Hang


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target", help="a module in tests/fuzz, such as gguf_files")
    parser.add_argument("--seconds", type=float, default=300, help="of CPU time")
    parser.add_argument("--replay", type=bytes.fromhex, help="try only this input, on both devices")
    given = parser.parse_args()
    os.environ.setdefault("OVENBIRD_CACHE_DIR", str(ROOT / ".test_cache"))
    logging.disable()
    warnings.simplefilter("ignore")
    signal.signal(signal.SIGPROF, _hang)
    resource.setrlimit(resource.RLIMIT_AS, (MAX_MAPPED_BYTES, MAX_MAPPED_BYTES))
    corpus = ROOT / ".fuzz_cache" / given.target
    if given.replay is not None:
        campaign = Campaign(given.target, 0)
        for device in ("reference", "cpu"):
            campaign.attempt(given.replay, device)
        campaign.end()
    corpus.mkdir(parents=True, exist_ok=True)
    for seed in range(200):
        (corpus / f"seed-{seed}").write_bytes(random.Random(seed).randbytes(MAX_CHOICES))
    flags = [f"-max_len={MAX_CHOICES}", "-len_control=0", f"-rss_limit_mb={MAX_RESIDENT_MB}"]
    flags += [f"-artifact_prefix={corpus}-", "-report_slow_units=600", "-verbosity=0"]
    kernels = (path.relative_to(SOURCE).with_suffix("") for path in SOURCE.glob("ovenbird/backends/cpu/**/*.py"))
    unwatched = [".".join(path.parts) for path in kernels]  # watching them only slows compilation
    with atheris.instrument_imports(include=["ovenbird"], exclude=unwatched):  # some are imported on first use
        campaign = Campaign(given.target, given.seconds)
        atheris.Setup([sys.argv[0], str(corpus), *flags], campaign)
        atheris.Fuzz()


main()
