"""Prefill and decode of a LiteRT bundle, against Google's own runtime."""

import sys
import tempfile
from collections.abc import Iterator

import litert_lm

from benchmarks import generation
from benchmarks.harness import Result, Setup, alternate, seconds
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
        setup.open(path) as engine,
        litert_lm.Engine(str(path), backend, cache_dir=cache, enable_benchmark=True) as peer,
    ):
        # The peer takes only text, adds a start token and cannot ignore its stops. A count never reaches one.
        counting = engine.tokenizer.encode(", ".join(map(str, range(generation.PROMPT_TOKENS))))
        prompt = engine.tokenizer.decode(counting[: generation.PROMPT_TOKENS - 1])
        sides = (lambda: our_round(engine), lambda: peer_round(peer, prompt))
        alternate(1, *sides)
        ours, theirs = alternate(setup.rounds, *sides)
    for phase, work in enumerate(["bundle prefill", "bundle decode"]):
        speeds = ([pair[phase] for pair in side] for side in (ours, theirs))
        yield Result(work, FILE, "tok/s", *speeds, peer_name="litert-lm-api", at_least=0.95)


def our_round(engine: Engine) -> tuple[float, float]:
    """Decodes greedily, as the peer does."""
    prefill, session = generation.our_prefill(engine)
    with session:
        decoding = seconds(lambda: session.predict(max_tokens=generation.REPLY_TOKENS, temperature=0))
        assert len(session.tokens) == generation.PROMPT_TOKENS + 1 + generation.REPLY_TOKENS
    return prefill, generation.REPLY_TOKENS / decoding


def peer_round(peer: litert_lm.Engine, prompt: str) -> tuple[float, float]:
    """By its own clock, which favours it: a prefill ends one step before the first token."""
    greedy = litert_lm.SamplerConfig(top_k=1)
    limit = generation.REPLY_TOKENS
    with peer.create_session(apply_prompt_template=False, sampler_config=greedy, max_output_tokens=limit) as session:
        session.run_prefill([prompt])
        session.run_decode()
        info = session.get_benchmark_info()
    assert (info.last_prefill_token_count, info.last_decode_token_count) == (generation.PROMPT_TOKENS, limit)
    return info.last_prefill_tokens_per_second, info.last_decode_tokens_per_second
