"""The first token of a long prompt after `kill -9` and a restart, against the same prompt when it is new."""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.harness import Result, Setup, fresh_prompt
from ovenbird import Engine

TOKENS = 9000
FILES = ("Llama-8B-Q4_K_M", "Qwen3.5-4B-Q4_K_M", "Gemma4-E4B-Q4_K_M")
_SECONDS_BEFORE_THE_KILL = 3


def run(setup: Setup) -> Iterator[Result]:
    for file in setup.chosen(*FILES):
        cold, warm = [], []
        for _ in range(setup.rounds):
            with tempfile.TemporaryDirectory(dir=setup.folder) as cache:
                request = [str(setup.model(file)), cache, setup.threads, fresh_prompt(TOKENS)]
                cold.append(_in_a_process(request))
                warm.append(_in_a_process(request))
            assert warm[-1]["logprobs"] == cold[-1]["logprobs"]
        speeds = ([TOKENS / each["seconds"] for each in side] for side in (warm, cold))
        yield Result(f"First token of {TOKENS:,} after a restart", file, "tok/s", *speeds, "a cold start", at_least=20)


def _in_a_process(request: list[object]) -> dict:
    command = [sys.executable, "-m", __name__]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        print(json.dumps(request), file=process.stdin, flush=True)
        answer = json.loads(process.stdout.readline())
        time.sleep(_SECONDS_BEFORE_THE_KILL)
        process.kill()
    return answer


def _answer(model: str, cache: str, threads: int, prompt: list[int]) -> None:
    engine = Engine(Path(model), threads=threads, cache_dir=cache, disk_cache=10 << 30, draft="off")
    reply = engine.complete(prompt, max_tokens=4, ignore_eos=True, seed=0, logprobs=5)
    print(json.dumps({"seconds": reply.timings.first_token, "logprobs": repr(reply.logprobs)}), flush=True)
    sys.stdin.read()  # until it is killed


if __name__ == "__main__":
    _answer(*json.loads(input()))
