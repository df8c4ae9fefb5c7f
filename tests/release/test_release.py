"""Programs and files from every release still work. What a release's folder holds is never edited."""

import json
import shutil

import pytest

from tests.release.interface import describe
from tests.release.stored import (
    QUESTION,
    RELEASES,
    SESSION_MODELS,
    WITH_A_PICTURE,
    greedy_reply,
    open_engine,
    open_seeing_engine,
    run_batch,
)

POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def release(request):
    return request.param


def pinned(release, name):
    return json.loads((release / f"{name}.json").read_text("utf-8"))


@pytest.fixture(scope="module")
def today():
    return describe()


def accepts_the_same_calls(old, new):
    positional = [parameter[0] for parameter in old if parameter[1] in POSITIONAL]
    added = [parameter for parameter in new if parameter not in old]
    return (
        all(parameter in new for parameter in old)
        and [parameter[0] for parameter in new[: len(positional)]] == positional
        and all(default is not None or kind.startswith("VAR") for _, kind, default in added)
    )


def test_python_names_and_parameters_remain(release, today):
    for name, parameters in pinned(release, "interface")["python"].items():
        assert name in today["python"]
        assert parameters is None or accepts_the_same_calls(parameters, today["python"][name]), name


@pytest.mark.parametrize("section", ["options", "settings"])
def test_defaults_remain(release, today, section):
    assert pinned(release, "interface")[section].items() <= today[section].items()


@pytest.mark.parametrize("section", ["commands", "routes"])
def test_flags_and_request_fields_remain(release, today, section):
    for name, words in pinned(release, "interface")[section].items():
        assert set(words) <= set(today[section][name]), name


def test_greedy_replies_are_unchanged(release):
    replies = pinned(release, "replies")["greedy"]
    assert {model: greedy_reply(model) for model in replies} == replies


@pytest.mark.parametrize("kind", SESSION_MODELS)
def test_a_saved_session_goes_on_with_its_cache(release, kind):
    with open_engine(SESSION_MODELS[kind]) as engine:
        session = engine.load_session(release / f"{kind}.session")
        assert session.messages[0] == {"role": "user", "content": QUESTION}
        reply = session.predict()
    assert reply.tokens == pinned(release, "replies")["sessions"][kind]
    assert reply.usage.cached_tokens == reply.usage.prompt_tokens - 1


@pytest.mark.parametrize("folder", WITH_A_PICTURE, ids=lambda folder: folder.name)
def test_a_saved_session_keeps_its_picture(folder):
    with open_seeing_engine() as engine:
        session = engine.load_session(folder / "picture.session")
        assert [part["type"] for part in session.messages[0]["content"]] == ["image_url", "text"]
        reply = session.predict()
    assert reply.tokens == pinned(folder, "replies")["sessions"]["picture"]
    assert reply.usage.cached_tokens == reply.usage.prompt_tokens - 1


def test_a_batch_resumes_from_its_output(release, tmp_path):
    output = shutil.copy(release / "batch.jsonl", tmp_path / "results.jsonl")
    run_batch(4, output)
    *kept, added = output.read_text("utf-8").splitlines()
    assert kept == (release / "batch.jsonl").read_text("utf-8").splitlines()
    assert json.loads(added)["custom_id"] == "r3"
