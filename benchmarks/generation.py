"""One sequence on each side, timed in tokens per second. Ovenbird's time is the caller's, with sampling and text."""

from collections.abc import Callable, Sequence

from benchmarks.harness import alternate, fresh_prompt, seconds
from benchmarks.llama import Context
from ovenbird import Engine, Session

PROMPT_TOKENS = 512
REPLY_TOKENS = 64


def our_prefill(engine: Engine, length: int = PROMPT_TOKENS) -> tuple[float, Session]:
    """The speed up to the first sampled token of a new session, and that session."""
    prompt = fresh_prompt(length)
    session = engine.session(seed=0, ignore_eos=True)

    def prefill() -> None:
        session.add_query_chunk(prompt)
        assert session.predict(max_tokens=1).usage.cached_tokens == 0, "a reused prefix would flatter the prefill"

    return length / seconds(prefill), session


def our_decode(session: Session, length: int = REPLY_TOKENS, seed: int = 0) -> float:
    def decode() -> None:
        assert len(session.predict(max_tokens=length, seed=seed).tokens) == length

    return length / seconds(decode)


def our_round(engine: Engine, prompt: int = PROMPT_TOKENS, reply: int = REPLY_TOKENS) -> tuple[float, float]:
    """The speeds of a prefill and of the decode after it."""
    prefill, session = our_prefill(engine, prompt)
    with session:
        return prefill, our_decode(session, reply)


def peer_prefill(context: Context, length: int = PROMPT_TOKENS) -> float:
    prompt = fresh_prompt(length)
    context.clear()
    return length / seconds(lambda: context.feed(prompt))


def peer_decoder(context: Context) -> Callable[..., float]:
    """A function that times a decode from the context's present state, however often it is called."""
    state = context.save()

    def decode(length: int = REPLY_TOKENS) -> float:
        tokens = fresh_prompt(length)
        context.restore(state)
        return length / seconds(lambda: [context.feed([token]) for token in tokens])

    return decode


def better_decoder(contexts: Sequence[Context]) -> tuple[Callable[..., float], Context]:
    """`peer_decoder` of the context that is faster in short trials, and that context."""
    decoders = [peer_decoder(context) for context in contexts]
    trials = alternate(3, *(lambda decode=decode: decode(8) for decode in decoders))
    best = trials.index(max(trials, key=max))
    return decoders[best], contexts[best]


def flash_note(context: Context) -> str:
    return f"flash attention {'on' if context.flash else 'off'}"
