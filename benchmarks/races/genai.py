"""The `openvino` backend against openvino-genai, on the same CPU plugin: prefill, and the decode after it."""

import os
from collections.abc import Iterator
from typing import Any

import numpy as np

from benchmarks import generation
from benchmarks.harness import Result, Setup, alternate, fresh_prompt
from benchmarks.models import SMALL
from ovenbird.backends.openvino.devices import has_bfloat16

PEER = "openvino-genai"
FILES = tuple(file for file in SMALL if file != "360M-Q4_K_M")  # that is mostly Q5_0, which the peer cannot open


def run(setup: Setup) -> Iterator[Result]:
    os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"

    # The peer computes in bfloat16 where the processor has it, so there Ovenbird races both ways.
    for file in setup.chosen(*FILES):
        for precision in ("f32", "bf16") if has_bfloat16() else ("f32",):
            yield from _race(setup, file, precision)


def _race(setup: Setup, file: str, precision: str) -> Iterator[Result]:
    import openvino_genai

    path = setup.model(file)
    option = "" if precision == "f32" else f', `precision="{precision}"`'
    peer = openvino_genai.LLMPipeline(path, "CPU", INFERENCE_NUM_THREADS=setup.threads)
    with setup.open(path, device="openvino", precision=precision) as engine:
        generation.our_round(engine, prompt=96, reply=2)
        _peer_round(peer, prompt=96, reply=2)
        ours, theirs = alternate(setup.rounds, lambda: generation.our_round(engine), lambda: _peer_round(peer))
    for phase, work in enumerate(["OpenVINO prefill, 512 tokens", "OpenVINO decode, 64 tokens"]):
        speeds = ([pair[phase] for pair in side] for side in (ours, theirs))
        yield Result(work + option, file, "tok/s", *speeds, PEER, at_least=0.95)


def _peer_round(
    peer: Any, prompt: int = generation.PROMPT_TOKENS, reply: int = generation.REPLY_TOKENS
) -> tuple[float, float]:
    """By the peer's own clock, with its defaults (8-bit K/V), greedy, and with no text to make."""
    import openvino

    tokens = openvino.Tensor(np.array([fresh_prompt(prompt)]))
    metrics = peer.generate(tokens, max_new_tokens=reply + 1, ignore_eos=True).perf_metrics
    return prompt * 1000 / metrics.get_ttft().mean, 1000 / metrics.get_tpot().mean
