"""Eight sessions decoding together, and restoring a saved session against computing it."""

import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from benchmarks import generation
from benchmarks.harness import Result, Setup, alternate, fresh_prompt, seconds
from benchmarks.llama import Context, Peer
from ovenbird import Engine

SESSIONS = 8
PROMPT_TOKENS = 128
REPLY_TOKENS = 48
RESTORED_TOKENS = 2048


def run(setup: Setup) -> Iterator[Result]:
    for file in setup.chosen("360M-Q4_0"):
        yield together(setup, file)
        yield restore(setup, file)


def together(setup: Setup, file: str) -> Result:
    path = setup.model(file)
    with setup.open(path) as engine, Peer(path, setup.threads) as peer:
        contexts = [peer.context(PROMPT_TOKENS + REPLY_TOKENS, flash=f, sequences=SESSIONS) for f in (True, False)]
        decoders = {context: peer_batch(context) for context in contexts}
        best = max(contexts, key=lambda context: max(decoders[context](4) for _ in range(3)))
        ours, theirs = alternate(setup.rounds, our_batch(engine), decoders[best])
    work = f"{SESSIONS} sessions together"
    return Result(work, file, "tok/s", ours, theirs, at_least=1.5, note=generation.flash_note(best))


def our_batch(engine: Engine) -> Callable[[], float]:
    sessions = [generation.our_prefill(engine, PROMPT_TOKENS)[1] for _ in range(SESSIONS)]

    def decode() -> None:
        futures = [session.predict_async(max_tokens=REPLY_TOKENS) for session in sessions]
        assert all(len(future.result().tokens) == REPLY_TOKENS for future in futures)
        for session in sessions:
            session.rewind(PROMPT_TOKENS + 1)

    return lambda: SESSIONS * REPLY_TOKENS / seconds(decode)


def peer_batch(context: Context) -> Callable[..., float]:
    for sequence in range(SESSIONS):
        context.feed(fresh_prompt(PROMPT_TOKENS), sequence)
    states = [context.save(sequence) for sequence in range(SESSIONS)]

    def decode(length: int = REPLY_TOKENS) -> float:
        for sequence, state in enumerate(states):
            context.restore(state, sequence)
        steps = [
            [(token, PROMPT_TOKENS + step, sequence, True) for sequence, token in enumerate(fresh_prompt(SESSIONS))]
            for step in range(length)
        ]
        return SESSIONS * length / seconds(lambda: [context.decode(rows) for rows in steps])

    return decode


def restore(setup: Setup, file: str) -> Result:
    """Each side ends with one new token. A restored cache lands in untouched memory, as after a restart."""
    with setup.open(setup.model(file)) as engine, tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "session"
        kept = [generation.our_prefill(engine, RESTORED_TOKENS)[1]]
        kept[0].save(path)

        def load() -> None:
            kept.append(engine.load_session(path))
            assert kept[-1].predict(max_tokens=1).usage.cached_tokens == RESTORED_TOKENS

        restored, computed = alternate(
            setup.rounds,
            lambda: RESTORED_TOKENS / seconds(load),
            lambda: generation.our_prefill(engine, RESTORED_TOKENS)[0],
        )
        note = f"a file of {path.stat().st_size / 1e6:.0f} MB in the system's file cache"
    work = f"Restoring {RESTORED_TOKENS:,} tokens"
    return Result(work, file, "tok/s", restored, computed, peer_name="computing them", at_least=20, note=note)
