import json
import os
import shutil
import stat
import subprocess
import sys
from pathlib import Path

import pytest

from ovenbird import Engine, InputError
from ovenbird.server import limits
from ovenbird.server.batch.run import run_batch
from ovenbird.server.batch.work import Work
from tests.cli.invoking import invoke
from tests.server.serving import HELLO, TINY, TINY_ARGUMENTS, wait_until
from tests.support import fixture_path, unmap_dropped_files


def line(custom_id, url="/v1/chat/completions", **fields):
    body = {"model": "gpt-4o", "messages": HELLO, "max_tokens": 3, "seed": 1} | fields if "chat" in url else fields
    return json.dumps({"custom_id": custom_id, "method": "POST", "url": url, "body": body}, ensure_ascii=False)


def records(path):
    return [json.loads(text) for text in path.read_text("utf-8").splitlines()]


@pytest.fixture
def target(tmp_path):
    return tmp_path / "out.jsonl"


@pytest.fixture
def run(catalog, tmp_path, target):
    def run(content, progress=lambda done, total: None):
        source = tmp_path / "in.jsonl"
        source.write_bytes(content if isinstance(content, bytes) else "\n".join(content).encode())
        run_batch(catalog, source, target, work=Work("same"), concurrency=2, progress=progress)
        return records(target)

    return run


def test_results_are_the_engines_in_the_inputs_order(run, engine):
    shown = []
    results = run([line(f"r{n}", seed=n, max_tokens=20 - n) for n in range(20)], lambda *counts: shown.append(counts))
    assert [(result["custom_id"], result["error"]) for result in results] == [(f"r{n}", None) for n in range(20)]
    assert [result["response"]["body"]["choices"][0]["message"]["content"] for result in results] == [
        engine.chat(HELLO, seed=n, max_tokens=20 - n).text for n in range(20)
    ]
    assert shown == [(done, 20) for done in range(21)]


def test_other_endpoints(run):
    lines = [
        line(1, "/v1/completions", prompt="a"),
        line(2, "/v1/embeddings", input="a"),
        line(3, "/v1/responses", input="a", max_output_tokens=1),
    ]
    assert [result["response"]["body"]["object"] for result in run(lines)] == ["text_completion", "list", "response"]


@pytest.mark.parametrize(
    ("bad", "custom_id", "cause"),
    [
        (b"{oops", None, "not valid JSON"),
        (b'{"custom_id": "caf\xe9"}', None, "not valid JSON"),
        (b"[1]", None, "custom_id"),
        (b"z" * 5000, None, "over the limit"),
        (b'{"custom_id": "x"}', "x", "body"),
        (line("first").encode(), "first", "line 1 has the same"),
        (line("x", "/v1/images").encode(), "x", "url"),
        (line("x", temperature=-9).encode(), "x", "temperature"),
        (line("x", stream=True).encode(), "x", "cannot stream"),
        (line("x", logit_bias={"9999": 1}).encode(), "x", "logit_bias"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_line_gets_its_own_record(run, monkeypatch, bad, custom_id, cause):
    monkeypatch.setattr(limits, "BODY_BYTES", 1000)
    first, failed, last = run(b"\n".join([line("first").encode(), b"", bad, line("last").encode()]))
    assert (first["error"], last["error"], last["custom_id"]) == (None, None, "last")
    assert (failed["custom_id"], failed["error"]["line"], failed["response"]["status_code"]) == (custom_id, 3, 400)
    assert cause in failed["error"]["message"]


def test_a_file_saved_on_windows_is_the_same_file(run):
    lines = [line("a\u2028b"), line("é")]
    results = run(lines)
    assert [result["custom_id"] for result in results] == ["a\u2028b", "é"]
    assert run("\r\n".join([*lines, "", ""]).encode("utf-8-sig")) == results


@pytest.mark.parametrize("kept", [0, 5, 40, -1])
def test_a_half_written_record_is_written_again(run, target, kept):
    lines = [line("a"), "bad", "bad", line("b")]
    before = run(lines)
    *whole, last = target.read_bytes().splitlines(keepends=True)
    target.write_bytes(b"".join(whole) + last[:kept])
    after = run(lines)
    assert after[0] == before[0]
    assert [result["id"] for result in after] == [result["id"] for result in before]


def test_only_mended_and_added_lines_run_again(run):
    first, _ = run([line("a"), line("b", temperature=-9)])
    results = run([line("new"), line("a"), line("b")])
    assert results[0] == first
    assert [(result["custom_id"], result["error"]) for result in results] == [("a", None), ("new", None), ("b", None)]


def test_a_failure_of_the_engine_is_tried_again(run, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Engine, "session", None)
        assert run([line("a")])[0]["response"]["status_code"] == 500
    assert [result["error"] for result in run([line("a")])] == [None]


@pytest.fixture
def command(tmp_path, target):
    def command(lines, *flags, model=TINY):
        source = tmp_path / "in.jsonl"
        source.write_text("\n".join(lines))
        invoke("batch", model, *TINY_ARGUMENTS[1:], source, "-o", target, *flags)
        return {record["custom_id"]: record for record in records(target)}

    return command


def test_a_longer_context_runs_what_failed_or_was_cut_short(command):
    lines = [
        line("fits"),
        line("too long", messages=[{"role": "user", "content": "z" * 80}]),
        line("cut", max_tokens=None, logit_bias={"2": -100}),
    ]
    before = command(lines, "--context-length=32")
    assert before["too long"]["error"]["code"] == "context_length_exceeded"
    assert command(lines, "--context-length=32")["cut"] == before["cut"]
    after = command(lines, "--context-length=128", "--threads=2")
    assert after["fits"] == before["fits"]
    assert after["too long"]["error"] is None
    assert after["cut"]["response"]["body"]["usage"]["total_tokens"] == 128


@pytest.mark.parametrize(
    "flags",
    [
        ["--temperature=0"],
        ["--image-tokens=4"],
        ["--chat-template={{ messages }}"],
        ["--lora", fixture_path("lora/peft")],
    ],
    ids=str,
)
def test_answers_under_other_flags_run_again_and_are_set_aside(command, target, flags, caplog):
    before = command([line("a")])
    after = command([line("a")], *flags)
    assert after["a"]["response"]["request_id"] != before["a"]["response"]["request_id"]
    assert records(target) == [after["a"]]
    assert records(Path(f"{target}.old")) == [before["a"]]
    assert "out.jsonl.old" in caplog.text


@pytest.mark.skipif(os.name != "posix", reason="needs file modes")
@pytest.mark.parametrize("earlier", [None, 0o644])
def test_answers_that_are_set_aside_stay_private(command, target, earlier):
    aside = Path(f"{target}.old")
    if earlier:
        aside.touch(earlier)
    command([line("a")])
    target.chmod(0o600)
    command([line("a")], "--temperature=0")
    assert [stat.S_IMODE(path.stat().st_mode) for path in (target, aside)] == [0o600, 0o600]
    assert len(records(aside)) == 1


@pytest.mark.skipif(os.name != "posix", reason="needs file modes")
def test_the_answers_to_a_private_input_are_private(run, target, tmp_path):
    (tmp_path / "in.jsonl").touch(0o600)
    run([line("a")])
    assert stat.S_IMODE(target.stat().st_mode) == 0o600


def test_a_model_is_known_by_its_content(command, tmp_path):
    copy = shutil.copyfile(TINY, tmp_path / "model.gguf")
    before = command([line("a")])
    assert command([line("a")], model=copy) == before
    unmap_dropped_files()
    shutil.copyfile(fixture_path("models/qwen2/model.gguf"), tmp_path / "other.gguf").replace(copy)
    assert command([line("a")], model=copy) != before


def test_a_lock_that_cannot_be_deleted_while_open_as_on_windows(run, monkeypatch):
    def unlink(path, missing_ok=False, real=Path.unlink):
        if path.suffix == ".lock":
            raise PermissionError(13, "Sharing violation")
        real(path, missing_ok)

    monkeypatch.setattr(Path, "unlink", unlink)
    assert len(run([line("a")])) == 1
    assert len(run([line("a"), line("b")])) == 2


@pytest.mark.parametrize("content", ["my notes", '{"a": 1}\n', '{"id": "batch_req_0", "error": null}\n'])
def test_an_output_that_holds_something_else_is_left_alone(run, target, content):
    target.write_text(content)
    with pytest.raises(InputError, match=r"line 1 .* choose another file"):
        run([line("a")])
    assert target.read_text("utf-8") == content
    assert sorted(path.name for path in target.parent.iterdir()) == ["in.jsonl", "out.jsonl"]


def test_two_batches_cannot_share_an_output(run):
    def second_batch(done, total):
        with pytest.raises(InputError, match="another batch"):
            run([line("a")])

    assert len(run([line("a")], second_batch)) == 1


def test_the_input_is_never_the_output(catalog, target):
    target.write_text(line("a"))
    with pytest.raises(InputError, match="is the input"):
        run_batch(catalog, target, target, work=Work("same"), concurrency=1, progress=print)


def test_the_command_resumes_after_a_kill_and_needs_no_web_framework(tmp_path, target):
    source = tmp_path / "in.jsonl"
    source.write_text("\n".join(line(n, seed=n, max_tokens=8) for n in range(100)))
    absent = "import sys; sys.modules.update(dict.fromkeys(['fastapi', 'starlette', 'uvicorn', 'prometheus_client']))"
    command = [sys.executable, "-c", f"{absent}; import ovenbird.cli; ovenbird.cli.main()", "batch", *TINY_ARGUMENTS]
    command += [source, "-o", target, "--concurrency=2"]
    with subprocess.Popen(command) as process:
        wait_until(lambda: process.poll() is not None or (target.exists() and b"\n" in target.read_bytes()), 0.002)
        process.kill()
    survived = target.read_text("utf-8").rpartition("\n")[0]
    assert 0 < len(survived.splitlines()) < 100

    finished = subprocess.run(command, capture_output=True, text=True, check=True)
    assert target.read_text("utf-8").startswith(survived)
    assert [result["custom_id"] for result in records(target)] == list(range(100))
    assert finished.stderr.endswith(f"{target}: 100 answered\n")


def test_a_full_disk_names_the_output_and_loses_no_answer(run, target):
    resource = pytest.importorskip("resource", reason="needs a limit on the size of files")

    def fill_the_disk(done, total):
        if done == 1:
            resource.setrlimit(resource.RLIMIT_FSIZE, (target.stat().st_size + 10, limits[1]))

    lines, limits = [line("a"), line("b")], resource.getrlimit(resource.RLIMIT_FSIZE)
    try:
        with pytest.raises(InputError, match=r"cannot write .*out\.jsonl"):
            run(lines, fill_the_disk)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    kept = target.read_text("utf-8").splitlines()[0]
    assert [result["custom_id"] for result in run(lines)] == ["a", "b"]
    assert target.read_text("utf-8").startswith(kept)
