"""What it costs to draft three tokens with a prediction layer and verify them, in plain steps, on a recurrent model.

The layer is a copy of the model's last. Its guesses are made, and then replaced by right or wrong ones. The reply is
kept to the commonest tokens, as English is; a last case has rare ones, for which the drafter needs the whole head.
"""

import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from unittest.mock import patch

import gguf
import numpy as np

from benchmarks.harness import Result, Setup, alternate, fresh_prompt
from ovenbird import Engine
from ovenbird.formats.gguf import read_gguf
from ovenbird.generation.speculation.planner import Plan, Planner
from ovenbird.runtime.costs import StepCosts
from ovenbird.runtime.job import Job

GUESSES = 3
STEPS = 16
COMMON_TOKENS = range(1000, 1064)
RARE_TOKENS = range(50_000, 50_064)
CASES = {
    "all right": (COMMON_TOKENS, True, 1.6),
    "all wrong": (COMMON_TOKENS, False, 1.6),
    "all wrong, rare tokens": (RARE_TOKENS, False, None),
}


def run(setup: Setup) -> Iterator[Result]:
    for file in setup.chosen("Qwen3.5-4B-Q4_K_M"):
        opened = partial(Engine, setup.model(file), threads=setup.threads)
        with tempfile.TemporaryDirectory() as folder:
            write_drafter(setup.model(file), drafter := Path(folder) / "mtp-model.gguf")
            with opened(draft=drafter) as drafting, opened(draft="off") as plain:
                for case, (tokens, right, target) in CASES.items():
                    ours, theirs = race(setup.rounds, drafting, plain, tokens, right=right)
                    work = f"Draft {GUESSES} tokens and verify them, {case}"
                    yield Result(work, file, "ms", ours, theirs, "one plain step", at_most=target)


def race(rounds: int, drafting: Engine, plain: Engine, tokens: range, *, right: bool) -> list[list[float]]:
    prompt = [tokens[token % len(tokens)] for token in fresh_prompt(64)]
    settings = {"temperature": 0, "logit_bias": dict.fromkeys(tokens, 100), "ignore_eos": True}
    length = 1 + STEPS * (1 + GUESSES if right else 1)
    text = prompt + plain.complete(prompt, max_tokens=length + GUESSES, **settings).tokens

    def plan(self: Planner, job: Job, costs: list[float], to_beat: float) -> Plan:
        if self.drafter.free:
            return Plan(0, [])
        made = zip(costs[1 : 1 + GUESSES], self.drafter.guesses(job), strict=False)
        return Plan(np.inf, [text[len(job.sequence.tokens) + ahead] ^ (not right) for ahead, _ in enumerate(made)])

    def step_milliseconds(engine: Engine, length: int) -> float:
        """The mean time between two chunks. The reply has room for more, so that no draft is cut short."""
        written = []
        times = []
        for chunk in engine.complete(prompt, stream=True, max_tokens=length + GUESSES, **settings):
            written += chunk.tokens
            times.append(time.perf_counter())
        assert written == text[len(prompt) :][: len(written)], "speculation must not change the reply"
        return 1000 * (times[STEPS] - times[0]) / STEPS

    def drafted() -> float:
        with patch.object(Planner, "plan", plan), patch.object(StepCosts, "shares", lambda *_: [1.0] * (1 + GUESSES)):
            return step_milliseconds(drafting, length)

    def undrafted() -> float:
        return step_milliseconds(plain, 1 + STEPS)

    drafted()
    return alternate(rounds, drafted, undrafted)


def write_drafter(model: Path, target: Path) -> None:
    file = read_gguf(model)
    architecture = file.metadata["general.architecture"]
    layers = file.metadata[f"{architecture}.block_count"]
    width = file.metadata[f"{architecture}.embedding_length"]
    writer = gguf.GGUFWriter(target, architecture)
    settings = {key: value for key, value in file.metadata.items() if key.startswith(f"{architecture}.")}
    settings |= {f"{architecture}.block_count": layers + 1, f"{architecture}.nextn_predict_layers": 1}
    for key, value in settings.items():
        value = value.tolist() if isinstance(value, np.ndarray) else value
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))

    last = f"blk.{layers - 1}."
    for name, tensor in file.tensors.items():
        if name.startswith(last):
            rows = tensor.data.reshape(*tensor.shape[:-1], -1)
            writer.add_tensor(name.replace(last, f"blk.{layers}."), rows, raw_dtype=tensor.type)
    queries = file.tensors[f"{last}attn_q.weight"]
    projection = np.resize(queries.data, (width, 2 * queries.row_bytes))
    writer.add_tensor(f"blk.{layers}.nextn.eh_proj.weight", projection, raw_dtype=queries.type)
    for norm in ("enorm", "hnorm", "shared_head_norm"):
        writer.add_tensor(f"blk.{layers}.nextn.{norm}.weight", np.ones(width, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
