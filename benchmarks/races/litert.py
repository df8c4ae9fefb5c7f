"""Prefill and decode of a LiteRT bundle, against Google's own runtime. docs/mediapipe.md says how to export the file."""

import sys
import tempfile
from collections.abc import Iterator

import litert_lm

from benchmarks import generation
from benchmarks.harness import Result, Setup, alternate
from ovenbird import Engine

FILE = "smollm2-135m-int8.litertlm"


def run(setup: Setup) -> Iterator[Result]:
    path = setup.folder / FILE
    if not path.exists():
        print(f"skipping litert: {path} is missing; docs/mediapipe.md says how to export it", file=sys.stderr)
        return
    litert_lm.set_min_log_severity(litert_lm.LogSeverity.ERROR)
    backend = litert_lm.Backend.CPU(thread_count=setup.threads)
    with (
        tempfile.TemporaryDirectory() as cache,
        Engine(path, threads=setup.threads) as engine,
        litert_lm.Engine(str(path), backend, cache_dir=cache, enable_benchmark=True) as peer,
    ):
        # The peer takes only text, adds a start token and cannot ignore its stops. A count never reaches one.
        counting = engine.tokenizer.encode(", ".join(map(str, range(generation.PROMPT_TOKENS))))
        prompt = engine.tokenizer.decode(counting[: generation.PROMPT_TOKENS - 1])
        sides = (lambda: generation.our_round(engine), lambda: peer_round(peer, prompt))
        alternate(1, *sides)
        ours, theirs = alternate(setup.rounds, *sides)
    for phase, work in enumerate(["bundle prefill", "bundle decode"]):
        speeds = ([pair[phase] for pair in side] for side in (ours, theirs))
        yield Result(work, FILE, "tok/s", *speeds, peer_name="litert-lm-api", at_least=0.95)


def peer_round(peer: litert_lm.Engine, prompt: str) -> tuple[float, float]:
    """Greedy and by its own clock, which stops a prefill one step before the first token. All that favours it."""
    greedy = litert_lm.SamplerConfig(top_k=1)
    limit = generation.REPLY_TOKENS
    with peer.create_session(apply_prompt_template=False, sampler_config=greedy, max_output_tokens=limit) as session:
        session.run_prefill([prompt])
        session.run_decode()
        info = session.get_benchmark_info()
    assert (info.last_prefill_token_count, info.last_decode_token_count) == (generation.PROMPT_TOKENS, limit)
    return info.last_prefill_tokens_per_second, info.last_decode_tokens_per_second
