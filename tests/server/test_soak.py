import json
import random
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.server.mixed import ask_at_random, solo_replies
from tests.server.serving import TINY_ARGUMENTS, events, in_process, variant, wait_until
from tests.support import SMOLLM

CLIENTS, REQUESTS, PROMPTS = 32, 2000, 100
CHAT = "/v1/chat/completions"


def request(number):
    """Prompts of many lengths, in families that share a prefix."""
    text = f"Family {number % 7} has a long common beginning. " * (1 + number % 5) + f"Member {number}."
    return {"messages": [{"role": "user", "content": text}], "temperature": 0, "max_tokens": 4 + number % 20}


@pytest.mark.peers
def test_many_clients_of_which_a_fifth_hang_up():
    with in_process(*TINY_ARGUMENTS, "--cache-memory=2M") as server:
        solo = [
            server.http.post(CHAT, json=request(n)).json()["choices"][0]["message"]["content"] for n in range(PROMPTS)
        ]

        def client(number):
            chance = random.Random(number)
            prompt, stream = chance.randrange(PROMPTS), chance.random() < 0.5
            body = request(prompt) | {"stream": stream}
            if number % 5 == 0:
                with server.send(CHAT, body | {"max_tokens": None, "ignore_eos": True}) as connection:
                    for _ in range(chance.randrange(4) * stream):  # at once, after the headers, or some tokens in
                        connection.recv(4096)
                return
            response = server.http.post(CHAT, content=json.dumps(body))
            if stream:
                text = "".join(event["choices"][0]["delta"].get("content", "") for event in events(response))
            else:
                text = response.json()["choices"][0]["message"]["content"]
            assert text == solo[prompt]

        memory = []
        with ThreadPoolExecutor(CLIENTS) as clients:
            for start in range(0, REQUESTS, REQUESTS // 4):
                list(clients.map(client, range(start, start + REQUESTS // 4)))
                wait_until(server.is_idle)
                memory.append(psutil.Process(server.process.pid).memory_info().rss / (1 << 20))

        print(f"MiB after each quarter: {memory}")
        assert memory[-1] - memory[0] < 5
        assert server.metric("ovenbird_requests_total", status="200") == PROMPTS + REQUESTS * 4 // 5
        assert server.metric("ovenbird_requests_total", status="499") == REQUESTS // 5


@pytest.mark.peers
def test_three_models_in_the_memory_of_two(tmp_path):
    """The budget covers weights and caches. What the process takes besides is measured with two models loaded."""
    original = tmp_path / "original.gguf"
    subprocess.run([sys.executable, "-m", "ovenbird", "convert", SMOLLM, original, "--quantize=q8_0"], check=True)
    bases = {"a": 1e5, "b": 1e3, "c": 1e1}
    files = {
        name: variant(tmp_path / f"{name}.gguf", {"llama.rope.freq_base": bases[name]}, original) for name in bases
    }
    solo = solo_replies(files, {"context_length": 256, "threads": 1})
    weights = original.stat().st_size
    budget = int(2.6 * weights)

    with in_process(*map(str, files.values()), f"--memory={budget}", "--context-length=256", "--threads=1") as server:
        process = psutil.Process(server.process.pid)
        server.chat(model="a")
        server.chat(model="b")
        overhead = process.memory_info().rss - 2 * weights
        samples = []
        done = threading.Event()

        def watch():
            while not done.wait(0.02):
                samples.append(process.memory_info().rss)

        with ThreadPoolExecutor(1 + CLIENTS) as threads:
            threads.submit(watch)
            try:
                answered = list(threads.map(lambda seed: ask_at_random(server, solo, random.Random(seed)), range(300)))
            finally:
                done.set()
        wait_until(server.is_idle)
        assert server.metric("ovenbird_model_loaded") == 2

    peak = max(samples) - overhead
    print(f"{sum(answered)} answered; MiB: budget {budget >> 20}, peak {peak >> 20}, besides {overhead >> 20}")
    assert 200 < sum(answered) < 280
    assert peak <= budget
