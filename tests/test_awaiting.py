import asyncio
import threading

import pytest

from ovenbird import InputError, OptionError
from tests.engines import alone, prompt, record_steps, started

MESSAGES = [{"role": "user", "content": "Hello"}]
SETTINGS = {"seed": 1, "ignore_eos": True, "max_tokens": 12}


async def tokens_of(stream):
    return [token async for chunk in stream for token in chunk.tokens]


def test_awaited_calls_give_what_blocking_ones_do(engine):
    async def main():
        replies = await asyncio.gather(
            engine.acomplete(prompt(20), **SETTINGS),
            started(engine, prompt(20)).apredict(),
            asyncio.create_task(engine.achat(MESSAGES, **SETTINGS)),
        )
        streamed = await tokens_of(engine.acomplete(prompt(20), stream=True, **SETTINGS))
        awaited_first = await tokens_of(await engine.achat(MESSAGES, stream=True, **SETTINGS))
        return [reply.tokens for reply in replies], streamed, awaited_first

    raw = alone(prompt(20)).tokens
    chat = engine.chat(MESSAGES, **SETTINGS).tokens
    assert asyncio.run(main()) == ([raw, raw, chat], raw, chat)


def test_neither_rendering_nor_steps_run_on_the_loop(engine):
    threads = set()

    def messages():
        threads.add(threading.current_thread())
        yield from MESSAGES

    record_steps(engine, lambda: threads.add(threading.current_thread()))
    asyncio.run(engine.achat(messages(), **SETTINGS))
    asyncio.run(tokens_of(engine.achat(messages(), stream=True, **SETTINGS)))
    assert threads and threading.current_thread() not in threads


def test_mistakes_raise_where_the_call_is_awaited(engine):
    with pytest.raises(OptionError, match="temperature"):
        asyncio.run(engine.acomplete("a", temperature="hot"))
    with pytest.raises(InputError):
        asyncio.run(tokens_of(engine.achat("Hello", stream=True)))


@pytest.mark.parametrize("has_begun", [False, True])
def test_a_cancelled_task_ends_its_reply_and_frees_the_session(engine, has_begun):
    stepping = threading.Event()
    cancelled = threading.Event()
    record_steps(engine, lambda: stepping.set() or cancelled.wait())
    session = started(engine, prompt(20), max_tokens=None)

    async def main():
        task = asyncio.create_task(session.apredict())
        await (asyncio.to_thread(stepping.wait) if has_begun else asyncio.sleep(0))
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        cancelled.set()
        await session.apredict(max_tokens=12)

    asyncio.run(main())
    assert session.tokens[20:] == alone(prompt(20)).tokens


def test_a_closed_stream_gives_nothing_more(engine):
    async def main():
        unread, read = (engine.acomplete(prompt(5), stream=True, **SETTINGS) for _ in range(2))
        await anext(read)
        for stream in (unread, read):
            await stream.aclose()
            assert await tokens_of(stream) == []

    asyncio.run(main())
