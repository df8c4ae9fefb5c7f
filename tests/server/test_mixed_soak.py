"""Every kind of request at once, with hang-ups, stalled readers and changing files, in too little memory."""

import json
import os
import random
import shutil
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import httpx
import numpy as np
import psutil
import pytest

from tests.media.cases import blank_png, data_url, noise, saved
from tests.server.serving import PATIENCE, TEMPLATE, TINY, in_process, variant, wait_until
from tests.speech.sounds import encoded, syllable
from tests.speech.toy import write_toy
from tests.support import fixture_path

pytestmark = [pytest.mark.peers, pytest.mark.skipif(os.name != "posix", reason="writes to open files, and signals")]

SEED = int(os.environ.get("SOAK_SEED", "0"))
CLIENTS = 8
REQUESTS = 240
DRAIN_SECONDS = 3
MEMORY = "3M"
CHAT = "/v1/chat/completions"
SYLLABLE = np.pad(syllable(), (4000, 0))


def write_models(folder):
    """The file or folder of each model, by its name."""
    template = {"tokenizer.chat_template": TEMPLATE, "llama.context_length": 2048}
    shutil.copytree(fixture_path("vision/qwen35"), folder / "vision")
    return {
        "a": variant(folder / "a.gguf", template),
        "b": variant(folder / "b.gguf", template | {"llama.rope.freq_base": 10.0}, TINY),
        "model": folder / "vision/model.gguf",
        "embedder": shutil.copy(fixture_path("retrieval/xlm-roberta/model.gguf"), folder / "embedder.gguf"),
        "reranker": shutil.copy(fixture_path("retrieval/qwen3-reranker/model.gguf"), folder / "reranker.gguf"),
        "toy": write_toy(folder / "toy"),
    }


def all_requests():
    """Each as its path, its fields and its files."""
    greedy = {"temperature": 0, "max_tokens": 12, "logprobs": True}
    for number in range(4):
        text = f"Family {number % 2} has a long common beginning. " * 2 + f"Member {number}."
        texts = [f"Nest {index} is of clay. " * (1 + number) for index in range(5 + 10 * number)]
        picture = {"type": "image_url", "image_url": {"url": data_url(saved(noise(number)))}}
        for model, content in (("a", text), ("b", text), ("model", [picture, {"type": "text", "text": text}])):
            yield CHAT, {"model": model, "messages": [{"role": "user", "content": content}], **greedy}, None
        yield "/v1/embeddings", {"model": "embedder", "input": texts}, None
        yield "/v1/rerank", {"model": "reranker", "query": "Of what?", "documents": texts[:8]}, None
        recording = {"file": encoded(np.tile(SYLLABLE, 1 + 2 * number), "wav")}
        yield "/v1/audio/transcriptions", {"model": "toy", "response_format": "verbose_json"}, recording


def answer(url, path, fields, files):
    """All that should not vary between runs, or None if the server asks for the request again."""
    body = {"data": fields, "files": files} if files else {"json": fields}
    response = httpx.post(url + path, **body, timeout=PATIENCE, trust_env=False, verify=False)
    if response.status_code == 503 and response.json()["error"]["code"] == "model_changed":
        return None
    assert response.status_code == 200, response.text
    return {key: value for key, value in response.json().items() if key not in ("id", "created", "usage", "timings")}


def spoil(file, chance):
    """Give the file its own content again, in one of the ways that people do."""
    content = file.read_bytes()
    match chance.choice(["touch", "overwrite", "rename"]):
        case "touch":
            file.touch()
        case "overwrite":
            file.write_bytes(content)
        case "rename":
            file.with_suffix(".new").write_bytes(content)
            file.with_suffix(".new").replace(file)


@contextmanager
def watching(server):
    """Two lists that get the seconds that /health takes, and the server's memory in MiB."""
    seconds = []
    memory = []
    done = threading.Event()

    def watch():
        process = psutil.Process(server.process.pid)
        while not done.wait(0.02):
            start = time.monotonic()
            assert server.http.get("/health").status_code == 200
            seconds.append(time.monotonic() - start)
            memory.append(process.memory_info().rss >> 20)

    with ThreadPoolExecutor(1) as watcher:
        watched = watcher.submit(watch)
        try:
            wait_until(lambda: memory)
            yield seconds, memory
        finally:
            done.set()
        watched.result()


def test_every_answer_equals_its_solo_run(tmp_path, cache_dir):
    models = write_models(tmp_path)
    files = [*tmp_path.rglob("*.gguf"), tmp_path / "toy/model.safetensors"]
    requests = list(all_requests())
    flags = [f"--memory={MEMORY}", f"--drain-seconds={DRAIN_SECONDS}", "--threads=1", f"--cache-dir={cache_dir}"]
    outcomes = []
    spoiling = threading.Lock()

    with in_process(*map(str, models.values()), *flags) as server, ExitStack() as left_open:
        by_model = sorted(range(len(requests)), key=lambda index: requests[index][1]["model"])
        solo = {}
        for index in by_model:
            path, fields, upload = requests[index]
            solo[index] = answer(server.url, path, fields | {"cache_salt": f"alone {index}"}, upload)
        assert solo[0]["choices"] != solo[1]["choices"]
        assert server.metric("ovenbird_model_loaded") < len(models)

        def client(number):
            chance = random.Random(SEED * REQUESTS + number)
            index = chance.randrange(len(requests))
            path, fields, upload = requests[index]
            (move,) = chance.choices(["ask", "hang up", "stall", "spoil"], [70, 20, 2, 8])
            if move == "hang up":
                with server.send(path, fields, files=upload):
                    time.sleep(chance.uniform(0, 0.05))
            elif move == "stall":
                with server.stall(model="a"):
                    time.sleep(chance.uniform(1, 3))
            elif move == "spoil":
                with spoiling:
                    spoil(chance.choice(sorted(files)), chance)
            else:
                while (result := answer(server.url, path, fields, upload)) is None:
                    outcomes.append("asked again")
                assert result == solo[index]
            outcomes.append(move)

        with watching(server) as (health_seconds, _), ThreadPoolExecutor(CLIENTS) as clients:
            list(clients.map(client, range(REQUESTS)))
        wait_until(server.is_idle)

        # What SIGTERM finds is far more work than fits in the drain time.
        left_open.enter_context(server.stall(model="a"))
        wait_until(server.sequences)
        texts = ["Nests are of clay. " * 20] * 2048
        recording = {"file": encoded(np.tile(SYLLABLE, 2000), "wav")}
        for _ in range(2):
            left_open.enter_context(server.send("/v1/embeddings", {"model": "embedder", "input": texts}))
            left_open.enter_context(server.send("/v1/audio/transcriptions", {"model": "toy"}, files=recording))
        start = time.monotonic()
        server.process.terminate()
        assert server.process.wait(PATIENCE) == 0
        stop_seconds = time.monotonic() - start

    counts = Counter(outcomes)
    print(f"{dict(counts)}; /health took at most {max(health_seconds):.2f} s, and stopping {stop_seconds:.2f} s")
    assert all(counts[move] for move in ("ask", "hang up", "stall", "spoil"))
    assert counts["asked again"] < counts["spoil"]
    assert max(health_seconds) < 1
    assert stop_seconds < DRAIN_SECONDS


def test_huge_requests_stop_nobody_and_a_huge_picture_takes_little_memory():
    def asking(parts):
        return {"messages": [{"role": "user", "content": parts}], "max_tokens": 1}

    def picture(side, channels=4):
        return {"type": "image_url", "image_url": {"url": data_url(blank_png(side, channels))}}

    text = {"type": "text", "text": "a"}
    huge = picture(8900)
    bodies = {
        "one huge picture": (CHAT, asking([huge]), 200),
        "257 huge pictures": (CHAT, asking([picture(8900, channels=1)] * 257), 400),
        "700,000 parts": (CHAT, asking([text] * 700_000), 400),
        "99,000 parts": (CHAT, asking([text] * 99_000), 400),
        "99,000 blocks": ("/v1/messages", asking([text] * 99_000), 400),
        "99,000 items": ("/v1/responses", {"input": [{"role": "user", "content": "a"}] * 99_000}, 400),
        "most ids": ("/v1/completions", {"prompt": [300] * 1_999_000}, 400),
        "most keys": (CHAT, asking("a") | {"metadata": {f"k{key}": key for key in range(499_000)}}, 200),
        "longest text": (CHAT, asking('"\\' * (15 << 20)), 400),
    }
    with in_process(str(fixture_path("vision/smolvlm/model.gguf")), "--threads=1", "--disk-cache=0") as server:
        assert server.http.post(CHAT, json=asking([picture(64)])).status_code == 200
        figures = {}
        for name, (path, body, status) in bodies.items():
            content = json.dumps(body).encode()
            with watching(server) as (seconds, memory):
                response = httpx.post(server.url + path, content=content, timeout=PATIENCE, trust_env=False)
            assert response.status_code == status, response.text
            figures[name] = (round(max(seconds), 2), max(memory) - memory[0])
    print(f"the most seconds for /health, and MiB more: {figures}")
    assert figures["one huge picture"][1] < 128
    assert all(seconds < 1 for seconds, _ in figures.values())
