"""Eight clients streaming chat replies over HTTP, against eight threads that stream them from an engine directly."""

import http.client
import json
import re
import subprocess
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import partial
from itertools import count
from pathlib import Path

from benchmarks.harness import Result, Setup, alternate, seconds
from ovenbird import Engine

CLIENTS = 8
REPLY_TOKENS = 64
SETTINGS = {"max_tokens": REPLY_TOKENS, "temperature": 0, "ignore_eos": True}

Messages = list[dict[str, str]]


def run(setup: Setup) -> Iterator[Result]:
    for file in setup.chosen("360M-Q4_0"):
        path = setup.model(file)
        with setup.open(path) as engine, _server(path, setup.threads) as port:
            sides = [_side(partial(_over_http, port)), _side(partial(_in_process, engine))]
            alternate(1, *sides)
            speeds = alternate(setup.rounds, *sides)
        note = "the clients share the cores with the server"
        yield Result(f"HTTP, {CLIENTS} clients", file, "tok/s", *speeds, "in process", at_least=0.9, note=note)


def _side(ask: Callable[[Messages], int]) -> Callable[[], float]:
    """Both sides get the same questions, and neither has seen a round's before."""
    numbers = count(100)

    def one_round() -> float:
        texts = [f"{next(numbers)} birds sat on a wire. Tell their story." for _ in range(CLIENTS)]
        counts: list[int] = []
        with ThreadPoolExecutor(CLIENTS) as clients:
            conversations = [[{"role": "user", "content": text}] for text in texts]
            elapsed = seconds(lambda: counts.extend(clients.map(ask, conversations)))
        assert counts == [REPLY_TOKENS] * CLIENTS
        return sum(counts) / elapsed

    return one_round


def _in_process(engine: Engine, messages: Messages) -> int:
    with engine.session(**SETTINGS) as session:
        session.add_messages(messages)
        return sum(len(chunk.tokens) for chunk in session.stream())


def _over_http(port: int, messages: Messages) -> int:
    request = {"messages": messages, "stream": True, "stream_options": {"include_usage": True}, **SETTINGS}
    with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("POST", "/v1/chat/completions", json.dumps(request))
        events = [json.loads(line[6:]) for line in connection.getresponse() if line.startswith(b"data: {")]
    return events[-1]["usage"]["completion_tokens"]


@contextmanager
def _server(path: Path, threads: int) -> Iterator[int]:
    command = [sys.executable, "-m", "ovenbird", "serve", str(path), "--port", "0", "--threads", str(threads)]
    command += ["--draft", "off"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert process.stderr
            yield next(
                int(found[1]) for line in process.stderr if (found := re.search(r"serving http:.*?:(\d+)", line))
            )
        finally:
            process.terminate()
