import json
import tracemalloc

import numpy as np
import pytest

from tests.cli.invoking import invoke
from tests.retrieval.cases import LONG_TEXT, SHORT_TEXTS, expected
from tests.support import fixture_path

LINES = [*SHORT_TEXTS[:3], "", LONG_TEXT]
THEIR_ROWS = [0, 1, 2, 4, 5]


def embed(*arguments, device="reference", **options):
    model = fixture_path("retrieval/xlm-roberta/checkpoint")
    return invoke("embed", model, *arguments, "--device", device, "--threads", 1, **options)


def read_json_lines(text):
    return np.float32([json.loads(line) for line in text.splitlines()])


@pytest.fixture
def lines(tmp_path):
    path = tmp_path / "lines.txt"
    path.write_text("".join(f"{line}\n" for line in LINES), "utf-8")
    return path


def test_every_kind_of_output_has_the_same_vector_for_each_line(lines, tmp_path):
    printed = embed(lines, "--truncate")
    vectors = read_json_lines(printed.stdout)
    np.testing.assert_allclose(vectors, expected("xlm-roberta", "vectors")[THEIR_ROWS], atol=0.001)
    assert "Embedding" in printed.stderr

    assert "5 vectors of 32" in embed(lines, "--truncate", "-o", tmp_path / "out.npy").stderr
    assert np.array_equal(np.load(tmp_path / "out.npy"), vectors)
    embed(lines, "--truncate", "-o", tmp_path / "out.jsonl")
    assert (tmp_path / "out.jsonl").read_text("utf-8") == printed.stdout


@pytest.mark.parametrize("piped", [False, True])
def test_a_file_from_windows_gives_the_clean_files_vectors(piped, lines):
    clean = embed(lines, "--truncate").stdout
    lines.write_bytes("\r\n".join(LINES).encode("utf-8-sig"))
    assert embed("-" if piped else lines, "--truncate", stdin=lines.read_bytes()).stdout == clean


def test_a_prompt_and_fewer_dimensions(lines):
    vectors = read_json_lines(embed(lines, "--truncate", "--prompt", "query", "--dimensions", 8).stdout)
    start = expected("xlm-roberta", "queries")[THEIR_ROWS, :8]
    np.testing.assert_allclose(vectors, start / np.linalg.norm(start, axis=1, keepdims=True), atol=0.002)


def test_an_empty_file_gives_an_empty_array(tmp_path):
    (tmp_path / "empty.txt").touch()
    embed(tmp_path / "empty.txt", "-o", tmp_path / "out.npy")
    assert np.load(tmp_path / "out.npy").shape == (0, 32)


def test_a_long_line_is_named_before_any_vector_is_written(lines):
    lines.write_text("clay\n" * 200 + LONG_TEXT)
    result = embed(lines, status=1)
    assert "line 201 of" in result.stderr and "--truncate" in result.stderr
    assert not result.stdout


def test_a_failure_leaves_the_earlier_output(tmp_path):
    output = tmp_path / "out.npy"
    output.write_bytes(b"earlier")
    assert "line 201 of standard input" in embed("-", "-o", output, stdin="clay\n" * 200 + LONG_TEXT, status=1).stderr
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"earlier"]


def test_mistakes_are_named(lines, tmp_path):
    def error(*arguments):
        return embed(*arguments, status=1).stderr

    assert "cannot read" in error(tmp_path / "absent.txt")
    assert "is the file to embed" in error(lines, "-o", lines)
    assert "no folder" in error(lines, "-o", tmp_path / "absent/out.npy")
    assert "not a plain file" in error(lines, "-o", tmp_path)
    assert "no prompt named" in error(lines, "--prompt", "passage")
    lines.write_text("clay", "utf-16")
    assert "save it as UTF-8" in error(lines)


def test_memory_does_not_grow_with_the_file(lines, tmp_path):
    def peak(count):
        lines.write_text(f"clay{' ' * 200}\n" * count)
        tracemalloc.start()
        try:
            embed(lines, "-o", tmp_path / "out.npy", device="cpu")
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    embed(lines, "--truncate", device="cpu")
    short = peak(300)
    growth = peak(3000) - short
    assert np.load(tmp_path / "out.npy").shape == (3000, 32)
    assert growth < (tmp_path / "out.npy").stat().st_size / 2
