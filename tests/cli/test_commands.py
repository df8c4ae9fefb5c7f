import json
import math
import os
import shutil

import gguf
import numpy as np
import pytest

from ovenbird import Engine
from ovenbird.base.options import Options
from ovenbird.cli.bench import step_cost
from ovenbird.cli.perplexity import score
from ovenbird.formats.gguf import read_gguf
from ovenbird.loading.readers import load_model
from tests.cli.invoking import invoke
from tests.formats.pdfs import pdf
from tests.support import fixture_path

MODEL = fixture_path("models/llama/model.gguf")
CHECKPOINT = fixture_path("models/llama/checkpoint")
RUN = ("run", MODEL, "--device", "reference", "--temperature", "0", "--max-tokens", "12")
TEMPLATE = "{% for m in messages %}\n[{{ m.role }}] {{ m.content }}\n{% endfor %}\n[assistant]"


def saved_on_windows(path, text):
    path.write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    return path


def test_run_answers_as_the_api_does():
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Why?"}]
    with Engine(MODEL, device="reference", chat_template=TEMPLATE) as engine:
        expected = engine.chat(messages, temperature=0, max_tokens=12)
    asked = (*RUN, "Why?", "--system", "Be brief.", "--chat-template", TEMPLATE)
    result = invoke(*asked)
    assert result.stdout_bytes.decode().replace(os.linesep, "\n").rstrip("\n") == expected.text.rstrip("\n")
    assert all(phase in result.stderr for phase in ("load", "compile", "prefill", "decode", "sampling"))
    reply = json.loads(invoke(*asked, "--json", "--logprobs", "2").stdout)
    assert (reply["tokens"], len(reply["logprobs"][0]["alternatives"])) == (expected.tokens, 2)


def test_a_prompt_from_a_file_or_a_pipe_equals_the_typed_one(tmp_path):
    def reply(*arguments, stdin=None):
        found = json.loads(invoke(*RUN, "--raw", "--json", *arguments, stdin=stdin).stdout)
        return found["tokens"], found["usage"]

    file = saved_on_windows(tmp_path / "prompt.txt", "one\ntwö\n")
    assert reply("one\ntwö") == reply("--file", file) == reply(stdin=file.read_bytes()) != reply("one")
    joined = reply("one\ntwö\n\nSum up")
    assert joined == reply("Sum up", "--file", file) == reply("Sum up", "--file", "-", stdin=file.read_bytes())
    assert joined == reply("-", "--file", file, stdin="Sum up\n")
    (document := tmp_path / "notes.pdf").write_bytes(pdf("Mud"))
    assert reply("[Page 1]\nMud\n\nWhy?") == reply("Why?", "--file", document) == reply("Why?", stdin=pdf("Mud"))


def test_images_come_before_the_prompt(tmp_path, messages_with_images):
    images = [tmp_path / "a.png", tmp_path / "b.png"]
    for image in images:
        image.write_bytes(b"pixels")
    invoke(*RUN, "Compare", "--chat-template", TEMPLATE, "--image", images[0], "--image", images[1])
    parts = [{"type": "image", "image": str(image)} for image in images]
    assert messages_with_images == [[*parts, {"type": "text", "text": "Compare"}]]


@pytest.mark.parametrize(
    ("flag", "text"), [("--json-schema", '{\n"enum": [417]\n}\n'), ("--grammar", 'root ::= "4" rest\nrest ::= "17"\n')]
)
def test_a_constraint_may_be_typed_or_in_a_file(tmp_path, flag, text):
    for value in (text, saved_on_windows(tmp_path / "constraint", text)):
        assert invoke(*RUN, "hi", "--raw", flag, value).stdout == "417\n"


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (("hi", "--json-schema", "absent.json"), 1, "cannot read absent.json"),
        (("hi", "--json-schema", "{'a': 1}"), 1, "--json-schema: the value is not JSON"),
        (("hi", "--cache-memory", "lots"), 1, "--cache-memory"),
        (("hi", "--logit-bias", "5"), 1, "--logit-bias"),
        (("hi", "--raw", "--top-p", "3"), 1, "top_p"),
        (("--file", MODEL), 1, "not UTF-8"),
        ((), 1, "prompt is empty"),
        (("-", "--file", "-"), 2, "only once"),
        (("hi", "--file", "-"), 1, "standard input is empty"),
        (("hi", "--image", "absent.png"), 1, "cannot read absent.png"),
        (("hi", "--raw", "--image", MODEL), 2, "--image"),
        (("hi", "--raw", "--system", "x"), 2, "--system"),
    ],
)
def test_bad_input_is_named(arguments, status, message):
    result = invoke(*RUN, *arguments, status=status)
    assert message in result.stderr
    assert result.stdout == ""


def test_a_reply_that_fills_the_context_says_so():
    assert "context of 8 tokens is full" in invoke(*RUN, "hi", "--raw", "--ignore-eos", "--context-length", "8").stderr


def test_inspect_shows_every_value_and_tensor():
    file, shown = read_gguf(MODEL), invoke("inspect", MODEL).stdout
    lines = {line.split()[0]: line for line in shown.splitlines() if line}
    assert file.metadata.keys() <= lines.keys()
    assert all(str(list(tensor.shape)) in lines[name] for name, tensor in file.tensors.items())
    assert lines["tokenizer.ggml.tokens"].endswith("(288 items)")
    report = json.loads(invoke("inspect", MODEL, "--json").stdout)
    assert report["metadata"]["tokenizer.ggml.tokens"] == list(file.metadata["tokenizer.ggml.tokens"])
    assert report["memory"]["cache_per_token"] == 2 * (2 * 2 * 32) * 2  # layers, keys and values of 2 heads, float16


def test_inspect_counts_the_memory_of_widened_weights():
    for name, widened in (("TQ1_0", True), ("Q4_K", False)):
        report = json.loads(invoke("inspect", fixture_path(f"quants/{name}.gguf"), "--json").stdout)
        stored = {tensor["name"]: tensor["bytes"] for tensor in report["tensors"]}
        looked_up = stored["token_embd.weight"] if "output.weight" in stored else 0  # it stays in the file
        extra = report["memory"]["weights"] - sum(stored.values()) + looked_up
        assert extra > 0 if widened else extra == 0


def test_inspect_shows_a_file_that_cannot_run_and_no_terminal_codes(tmp_path):
    writer = gguf.GGUFWriter(tmp_path / "odd.gguf", "exotic")
    writer.add_name("\x1b[2Jname")
    writer.add_float32("odd", math.nan)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    shown = invoke("inspect", tmp_path / "odd.gguf").stdout
    assert "'exotic' is not supported" in shown
    assert "\\x1b[2Jname" in shown
    assert json.loads(invoke("inspect", tmp_path / "odd.gguf", "--json").stdout)["metadata"]["odd"] == "nan"


def test_convert_writes_the_type_asked_for_and_replaces_no_other_file(tmp_path):
    invoke("convert", CHECKPOINT, tmp_path / "out.gguf", "--quantize", "Q8_0")
    assert read_gguf(tmp_path / "out.gguf").tensors["blk.0.attn_q.weight"].type.name == "Q8_0"
    precious = shutil.copy(CHECKPOINT / "config.json", tmp_path)
    assert "is not a GGUF" in invoke("convert", CHECKPOINT, precious, status=1).stderr
    assert "itself" in invoke("convert", tmp_path / "out.gguf", tmp_path / "out.gguf", status=1).stderr


def test_pull_fills_the_cache_and_clear_removes_only_its_entries(tmp_path):
    def kinds():
        return json.loads(invoke("cache", "list", "--json", "--cache-dir", tmp_path).stdout)["kinds"]

    (tmp_path / "notes.txt").write_text("mine")
    assert "Converting" in invoke("pull", CHECKPOINT, "--cache-dir", tmp_path).stderr
    assert kinds()["models"]["entries"] == 1
    assert "models" in invoke("cache", "list", "--cache-dir", tmp_path).stdout
    invoke("cache", "clear", "--cache-dir", tmp_path)
    assert (kinds(), (tmp_path / "notes.txt").read_text("utf-8")) == ({}, "mine")


def test_perplexity_scores_the_second_half_of_each_chunk():
    logits = np.log(np.array([[0.01, 0.99]] * 4 + [[0.25, 0.75]] * 3 + [[0.5, 0.5]], np.float32))
    assert score(lambda _: logits, [[0] * 8] * 2) == pytest.approx((4, 0, 6), abs=1e-5)


def test_perplexity_agrees_with_llama_cpps_tool(tmp_path):
    text = "The ovenbird builds a dome of clay.\n" * 20
    (clean := tmp_path / "clean.txt").write_text(text)
    measure = ("perplexity", MODEL, "--device", "reference", "--json", "--context-length", "256", "--chunks", "2")
    result = json.loads(invoke(*measure, clean).stdout)
    assert (result["chunks"], result["tokens"]) == (2, 254)
    # What `llama-perplexity -c 256 --chunks 2` printed for this model and text.
    assert (result["perplexity"], result["standard_error"]) == pytest.approx((343.0256, 20.73413), rel=1e-4)
    assert json.loads(invoke(*measure, saved_on_windows(tmp_path / "windows.txt", text)).stdout) == result
    assert "fewer than 256 tokens" in invoke(*measure, "-", stdin="short", status=1).stderr


def test_bench_reports_speeds_shares_and_a_profile():
    bench = ("bench", MODEL, "--threads", "1", "--max-tokens", "4", "--rounds", "2", "--profile")
    report = json.loads(invoke(*bench, "--prompt-tokens", "16", "--json").stdout)
    for result in (report["prefill"], report["decode"]):
        assert len(result["rounds"]) == 2
        assert result["share_of_bandwidth"] == result["bytes_per_second"] / report["machine"]["read_bytes_per_second"]
        assert len(result["profile_seconds"]) > 2
        assert result["profile_seconds"]["outside kernels"] > 0
    assert "outside kernels" in invoke(*bench, "--prompt-tokens", "16", "--device", "reference").stdout
    assert "need 517 tokens" in invoke(*bench, status=1).stderr


def test_a_steps_cost_counts_only_the_chosen_experts():
    model = load_model(fixture_path("models/qwen3moe/model.gguf"), Options())
    matrices = [tensor for name, tensor in model.file.tensors.items() if len(tensor.shape) > 1 and "embd" not in name]
    shares = [2 / 6 if len(tensor.shape) == 3 else 1 for tensor in matrices]
    sizes = np.array([(tensor.data.nbytes, 2 * math.prod(tensor.shape)) for tensor in matrices])
    assert step_cost(model.graph, 1) == pytest.approx(shares @ sizes)


def test_devices_lists_what_device_takes():
    assert {"cpu", "reference", "openvino:CPU"} <= json.loads(invoke("devices", "--json").stdout).keys()


@pytest.mark.skipif(os.name != "posix", reason="needs file modes")
def test_the_vectors_of_a_private_file_are_private(tmp_path):
    (notes := tmp_path / "notes.txt").touch(0o600)
    notes.write_text("Mud\n")
    invoke("embed", MODEL, notes, "-o", vectors := tmp_path / "notes.npy", "--device=reference")
    assert vectors.stat().st_mode == notes.stat().st_mode
