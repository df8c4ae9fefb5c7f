"""Servers on loopback for the tests to talk to, and ways of talking to them."""

import json
import re
import socket
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import httpx
import openai
from prometheus_client.parser import text_string_to_metric_families

from ovenbird.formats.gguf import read_gguf
from ovenbird.server.catalog import Catalog
from ovenbird.server.config import Access, Models
from ovenbird.server.http import standalone
from tests.support import fixture_path, write_gguf

TINY = str(fixture_path("models/llama/model.gguf"))
TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:"
TINY_OPTIONS = {"chat_template": TEMPLATE, "threads": 1, "context_length": 2048, "draft": "off"}
TINY_ARGUMENTS = [TINY, *(f"--{name.replace('_', '-')}={value}" for name, value in TINY_OPTIONS.items())]
WEATHER = {
    "name": "weather",
    "parameters": {
        "type": "object",
        "properties": {"city": {"enum": ["Oslo", "Lima"]}},
        "required": ["city"],
        "additionalProperties": False,
    },
}
TWO_CALLS = "".join(
    f'<tool_call>\n{{"name": "weather", "arguments": {{"city": "{city}"}}}}\n</tool_call>' for city in ("Oslo", "Lima")
)
HELLO = [{"role": "user", "content": "Hello"}]
PATIENCE = 240  # seconds before a test gives up on something that should happen


@dataclass
class Server:
    port: int
    process: subprocess.Popen | None = None

    def __post_init__(self):
        self.url = f"http://127.0.0.1:{self.port}"
        self.http = httpx.Client(base_url=self.url, timeout=PATIENCE, trust_env=False)
        self._others = ExitStack()
        self._transport = openai.DefaultHttpxClient(trust_env=False)
        options = {"base_url": f"{self.url}/v1", "api_key": "unused", "max_retries": 0, "http_client": self._transport}
        # The strict client checks every answer against OpenAI's types. Those leave out two things that OpenAI sends
        # too: base64 embeddings, and a null finish_reason in a stream of completions.
        self.client = openai.OpenAI(**options, _strict_response_validation=True)
        self.lenient = openai.OpenAI(**options)

    @cached_property
    def anthropic(self):
        import anthropic

        transport = self._others.enter_context(anthropic.DefaultHttpxClient(trust_env=False))
        options = {"base_url": self.url, "api_key": "unused", "max_retries": 0, "timeout": PATIENCE}
        return anthropic.Anthropic(**options, http_client=transport, _strict_response_validation=True)

    @cached_property
    def ollama(self):
        import ollama

        return self._others.enter_context(ollama.Client(self.url, timeout=PATIENCE, trust_env=False))

    def chat(self, **fields):
        return self.client.chat.completions.create(**{"model": "model", "messages": HELLO, "max_tokens": 8} | fields)

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = (sample for family in families for sample in family.samples if sample.name == name)
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())

    def sequences(self):
        return self.metric("ovenbird_sequences_running") + self.metric("ovenbird_sequences_queued")

    def is_idle(self):
        return not self.sequences() and not self.metric("ovenbird_cache_pages_used")

    def send(self, path, body, *, files=None, withhold=0):
        """A socket that has sent a request, but for its last `withhold` bytes. Closing it is hanging up."""
        request = httpx.Request("POST", path, **({"data": body, "files": files} if files else {"json": body}))
        data = request.read()
        headers = {**request.headers, "Host": "127.0.0.1", "Connection": "close"}
        head = f"POST {path} HTTP/1.1\r\n" + "".join(f"{name}: {value}\r\n" for name, value in headers.items())
        connection = socket.socket()
        connection.settimeout(PATIENCE)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 14)  # so that an unread stream soon stalls
        connection.connect(("127.0.0.1", self.port))
        connection.sendall(f"{head}\r\n".encode() + data[: len(data) - withhold])
        return connection

    def stall(self, **fields):
        """A socket that has asked for a stream of megabytes, and reads none of it."""
        body = {"messages": HELLO, "stream": True, "ignore_eos": True, "logprobs": True, "top_logprobs": 20, "n": 4}
        return self.send("/v1/chat/completions", body | fields)

    def close(self):
        self.http.close()
        self._transport.close()
        self._others.close()


@contextmanager
def in_thread(catalog, **access):
    access = Access(**{"port": 0, "drain_seconds": 5} | access)
    with standalone.bind(access) as listener:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1 << 16)  # so that an unread stream soon stalls
        listener.listen()
        uvicorn, server = standalone.build_server(catalog, access), Server(listener.getsockname()[1])
        thread = threading.Thread(target=uvicorn.run, args=([listener],), daemon=True)
        thread.start()
        try:
            yield server
        finally:
            server.close()
            uvicorn.should_exit = True
            thread.join(PATIENCE)


@contextmanager
def in_process(*arguments):
    """`ovenbird serve`, as a user starts it. Nothing that it logs may be a traceback."""
    with tempfile.TemporaryDirectory() as folder, (log := Path(folder, "log")).open("w") as stderr:
        command = [sys.executable, "-m", "ovenbird", "serve", *arguments, "--port", "0"]
        process = subprocess.Popen(command, stderr=stderr)
        try:
            wait_until(lambda: process.poll() is not None or "serving http" in log.read_text())
            assert process.poll() is None, log.read_text()
            server = Server(int(re.search(r"serving http://127.0.0.1:(\d+)", log.read_text())[1]), process)
            yield server
            server.close()
        finally:
            process.terminate()
            try:
                process.wait(PATIENCE)
            finally:
                process.kill()
        assert "Traceback" not in log.read_text(), log.read_text()


@contextmanager
def serving(model=None, *more_models, options=TINY_OPTIONS, **fields):
    """A server with a catalog of its own, which is its `catalog`."""
    models = Models(model=model and str(model), more_models=tuple(map(str, more_models)), options=options, **fields)
    with Catalog(models) as catalog, in_thread(catalog) as server:
        server.catalog = catalog
        yield server


def variant(path, changes, original=TINY):
    """A copy of a model with other metadata."""
    file = read_gguf(original)
    return write_gguf(path, {**file.metadata, **changes}, file.tensors)


def wait_until(condition, interval=0.02):
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(interval)
    return result


def events(response):
    """The JSON of each server-sent event."""
    return [json.loads(line[6:]) for line in response.iter_lines() if line.startswith("data: {")]
