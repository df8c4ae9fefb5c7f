import csv
import io
import json
import re
import subprocess
import sys

import pytest

from tests.engines import tiny_engine
from tests.media.cases import lettered
from tests.support import ROOT, SMOLLM, fixture_path


def run(example, *arguments):
    command = [sys.executable, "-X", "utf8", ROOT / "examples" / example, *arguments]
    return subprocess.run(command, stdout=subprocess.PIPE, encoding="utf-8", check=True).stdout


@pytest.fixture
def letters(tmp_path):
    folder = tmp_path / "lettres reçues"
    folder.mkdir()
    (folder / "parcel.txt").write_bytes(b"\xef\xbb\xbfDear shop,\r\n\r\nMy parcel was sent to Lyon by mistake.\r\n")
    (folder / "trip.txt").write_text("We had a lovely holiday.\n\nOur hotel in Oslo served fish for breakfast.\n")
    return folder


def test_extract(letters):
    records = [json.loads(line) for line in run("extract.py", letters, "--model", SMOLLM).splitlines()]
    assert [record["file"] for record in records] == ["parcel.txt", "trip.txt"]
    assert all(record.keys() == {"file", "topic", "places", "mood"} for record in records)


def test_ask(letters):
    printed = run("ask.py", letters, "Where was the parcel sent?", "What did the hotel serve?", "--model", SMOLLM)
    (first, _), (second, reused) = re.findall(r"from (\S+); (\d+) tokens", printed)
    assert (first, second) == ("parcel.txt", "trip.txt")
    assert int(reused) > 15
    assert "Lyon" in printed


def test_branch():
    printed = run("branch.py", "--model", SMOLLM)
    assert "Paris" in printed
    assert [int(shared) > 40 for shared in re.findall(r"\((\d+) of", printed)] == [True, True]


def test_call_tool():
    arguments, result = re.match(r"multiply\((.*)\) = (\d+)", run("call_tool.py", "--model", SMOLLM)).groups()
    factors = json.loads(arguments)
    assert factors["a"] * factors["b"] == int(result)


def test_read_picture(tmp_path):
    lettered((512, 384), 56, "BAKERY OPEN").save(tmp_path / "sign.jpg")
    printed = run("read_picture.py", tmp_path / "sign.jpg", "What does the sign say?", "--image-tokens", "64")
    assert "bakery open" in printed.lower()


def test_small_graph():
    errors = re.findall(r"(\S+) from reference", run("small_graph.py"))
    assert [float(error) < 0.02 for error in errors] == [True, True]


def test_tiny_engine_writes_what_the_real_one_does():
    prompts = ["Once upon a time", "A" * 70]
    printed = run("tiny_engine.py", *prompts, "--model", fixture_path("models/llama/model.gguf"))
    with tiny_engine() as engine:
        starts = [engine.tokenizer.encode(text, add_bos=True) for text in prompts]
        whole = [ids + engine.complete(ids, temperature=0, max_tokens=20).tokens for ids in starts]
        assert printed.splitlines() == [repr(engine.tokenizer.decode(ids)) for ids in whole]


def test_label_rows(tmp_path):
    texts = ["I love it, it is wonderful!", 'Terrible.\r\nIt broke, and I "hate" it.']
    with (tmp_path / "reviews.csv").open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file).writerows([("id", "text"), *enumerate(texts)])
    printed = run("label_rows.py", tmp_path / "reviews.csv", "text", "positive", "negative", "--model", SMOLLM)
    happy, unhappy = rows = list(csv.DictReader(io.StringIO(printed)))
    assert [row["id"] for row in rows] == ["0", "1"] and happy["text"] == texts[0]
    assert [float(row["p(positive)"]) + float(row["p(negative)"]) for row in rows] == pytest.approx([1, 1], abs=2e-4)
    assert float(happy["p(positive)"]) > float(unhappy["p(positive)"]) and happy["label"] == "positive"
