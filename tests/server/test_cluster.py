import ipaddress
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import openai
import psutil
import pytest

from tests.server.serving import HELLO, TINY_ARGUMENTS, in_process, wait_until

pytestmark = pytest.mark.peers


def conversation(number):
    return [{"role": "user", "content": f"{number} is the number of this conversation."}]


def ask(server, messages, **fields):
    """The replica that answers, and its answer."""
    raw = server.client.chat.completions.with_raw_response.create(
        **{"model": "model", "messages": messages, "max_tokens": 2, "temperature": 0} | fields
    )
    return raw.headers["X-Replica"], raw.parse()


def replicas_by_conversation(server):
    return {number: ask(server, conversation(number))[0] for number in range(24)}


def processes(server):
    return psutil.Process(server.process.pid).children(recursive=True)


@pytest.fixture(scope="module")
def server():
    with in_process(*TINY_ARGUMENTS, "--replicas=2") as server:
        yield server
        started = processes(server)
    assert server.process.returncode == 0
    wait_until(lambda: not any(each.is_running() and each.status() != psutil.STATUS_ZOMBIE for each in started))


def test_the_cluster_stays_on_loopback(server):
    sockets = [each for process in processes(server) for each in process.net_connections()]
    addresses = {ipaddress.ip_address(end.ip) for each in sockets for end in (each.laddr, each.raddr) if end}
    assert addresses
    assert [one for one in addresses if not (getattr(one, "ipv4_mapped", None) or one).is_loopback] == []
    assert not any("dashboard.py" in " ".join(process.cmdline()) for process in processes(server))


def test_it_is_the_same_app(server, engine):
    assert server.chat(seed=1).choices[0].message.content == engine.chat(HELLO, max_tokens=8, seed=1).text
    assert "<title>Ovenbird</title>" in server.http.get("/").text
    assert server.http.get("/v1/models", headers={"Host": "other.example"}).status_code == 403
    with pytest.raises(openai.BadRequestError, match="temperature"):
        server.chat(temperature=-9, stream=True)


def test_the_other_dialects_pass_through(server, engine):
    expected = engine.chat(HELLO, max_tokens=8, temperature=0).text
    parts = server.ollama.chat("model", HELLO, stream=True, options={"temperature": 0, "num_predict": 8})
    assert "".join(part.message.content for part in parts) == expected
    with server.anthropic.messages.stream(
        model="model", messages=HELLO, max_tokens=8, extra_body={"temperature": 0}
    ) as stream:
        assert stream.get_final_text() == expected


def test_conversations_spread_out_and_stay_with_their_cache(server):
    homes = replicas_by_conversation(server)
    assert len(set(homes.values())) == 2
    for number, home in homes.items():
        replica, answer = ask(server, [*conversation(number), {"role": "assistant", "content": "So?"}, *HELLO])
        assert replica == home
        assert answer.usage.prompt_tokens_details.cached_tokens > 30


def test_hanging_up_reaches_the_replica(server):
    _, stream = ask(server, HELLO, stream=True, max_tokens=None, n=16, extra_body={"ignore_eos": True})
    next(stream)
    stream.close()
    wait_until(lambda: server.metric("ovenbird_requests_total", status="499"))


def test_a_killed_replica_fails_its_own_requests_and_comes_back(server):
    homes = replicas_by_conversation(server)
    chosen = [number for home in set(homes.values()) for number in [n for n in homes if homes[n] == home][:3]]
    streaming = threading.Barrier(len(chosen) + 1)

    def client(number):
        long = {"max_tokens": 400, "extra_body": {"ignore_eos": True}}
        _, stream = ask(server, conversation(number), stream=True, **long)
        next(stream)
        streaming.wait()
        try:
            return list(stream)[-1].choices[0].finish_reason
        except openai.APIError as error:
            return error.body["type"]

    victim = next(process for process in processes(server) if ":Replica" in " ".join(process.cmdline()))
    with ThreadPoolExecutor(len(chosen)) as clients:
        outcomes = clients.map(client, chosen)
        streaming.wait(60)
        victim.kill()
        by_home = {(homes[number], outcome) for number, outcome in zip(chosen, outcomes, strict=True)}
    assert sorted(outcome for _, outcome in by_home) == ["length", "server_error"]

    survivor = next(home for home, outcome in by_home if outcome == "length")
    numbers = itertools.count()
    wait_until(lambda: ask(server, conversation(next(numbers)))[0] != survivor, interval=0.2)
    assert len(set(replicas_by_conversation(server).values()) - set(homes.values())) == 1
