import json
import logging
from pydoc_data.topics import topics

import numpy as np
import pytest

from ovenbird import Engine, InputError, OptionError, convert
from ovenbird.base.progress import listening
from ovenbird.formats.gguf import read_gguf
from ovenbird.formats.tensor import Tensor, TensorType
from ovenbird.graph import Graph
from ovenbird.models import build_model
from ovenbird.quantise import journal, sizing, stages, texts
from ovenbird.quantise.divergence import Predictions
from ovenbird.quantise.grids import GRIDS
from ovenbird.quantise.statistics import Statistics
from tests.cli.invoking import invoke
from tests.quantise.test_rounding import each_type, rounded
from tests.support import MODELS, fixture_path, write_gguf

PROSE = " ".join(topics["specialnames"].split())
LLAMA = fixture_path("models/llama/model.gguf")


@pytest.fixture
def text(tmp_path):
    (path := tmp_path / "text.txt").write_text(PROSE[:1600], "utf-8")
    return path


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.gguf"


def divergence(path, original):
    """On text that no calibration here has seen."""
    with Engine(original, device="reference") as exact, Engine(path, device="reference") as engine:
        tokens = exact.tokenizer.encode(PROSE[9000:9400])[:200]
        return Predictions(exact.logits(tokens)).divergences(engine.logits(tokens)).mean()


def correlated(count, width=256):
    mixing = np.random.default_rng(0).standard_normal((width, width)) * np.geomspace(1, 0.02, width)[:, None]
    return (np.random.default_rng(count).standard_normal((count, width)) @ mixing).astype(np.float32)


@each_type
def test_feedback_halves_the_error_in_the_results(kind):
    weights = np.random.default_rng(1).standard_normal((32, 256), np.float32)
    statistics = Statistics(256)
    statistics.add(correlated(8000))
    guide = statistics.guide(GRIDS[kind].group)
    fed_back, loss = rounded(weights, kind, guide)
    errors = [np.square((each - weights) @ correlated(1000).T).sum() for each in (fed_back, rounded(weights, kind)[0])]
    assert errors[0] < 0.5 * errors[1]
    shares = guide.shares.transpose(1, 0, 2).reshape(256, 256)
    assert loss == pytest.approx(
        (np.square((weights - fed_back)[:, guide.order] @ shares) * guide.importance).sum(), 1e-3
    )


def test_drift_is_corrected_as_far_as_it_follows_from_the_input():
    x = correlated(8000)
    random = np.random.default_rng(2)
    cause = random.standard_normal((256, 8), np.float32)

    def predicted(drift):
        statistics = Statistics(256)
        statistics.add(x)
        statistics.add_drift(x[:4000], drift[:4000], second_half=False)
        statistics.add_drift(x[4000:], drift[4000:], second_half=True)
        correction = statistics.correction()
        return 0 * drift if correction is None else x @ correction.T

    assert np.linalg.norm(predicted(x @ cause) - x @ cause) < 0.15 * np.linalg.norm(x @ cause)
    noise = random.standard_normal((8000, 8), np.float32)
    assert np.linalg.norm(predicted(noise)) < 0.02 * np.linalg.norm(noise)  # plain regression would take 0.18 of it


@pytest.mark.parametrize("model", MODELS)
def test_stages_hand_on_all_that_later_ones_need(model):
    file = read_gguf(fixture_path(f"models/{model}/model.gguf"))
    graph = Graph({"logits": build_model(file).graph.outputs["logits"]})
    names = {name for name, tensor in file.tensors.items() if tensor.type == TensorType.F16 and len(tensor.shape) > 1}
    known, rounded_names = set(), []
    for stage in stages.cut_into_stages(graph, names):
        assert known >= stage.graph.inputs.keys()
        known = (known | stage.graph.outputs.keys()) & stage.kept
        rounded_names += [matrix.name for product in stage.products for matrix in product.matrices]
    assert len(rounded_names) == len(set(rounded_names)) >= 0.8 * len(names)


# Shared keys and per-layer inputs; latent attention; layers that run twice; experts beside a delta net.
UNUSUAL = ("gemma4", "deepseek2", "inkling2-loop", "qwen35moe")


@pytest.mark.parametrize("model", ["llama", "mixtral", *(pytest.param(n, marks=pytest.mark.peers) for n in UNUSUAL)])
def test_calibration_beats_plain_rounding(model, text, out):
    original = fixture_path(f"models/{model}/model.gguf")
    plain = divergence(*convert(original, out, quantize="q4_0"), original)
    before = {name: tensor.data.tobytes() for name, tensor in read_gguf(out).tensors.items() if "_exps.w" in name}
    assert divergence(*convert(original, out, quantize="q4_0", calibration=text, threads=1), original) < plain
    after = read_gguf(out).tensors
    assert all(after[name].data.tobytes() != data for name, data in before.items() if after[name].type.name == "Q4_0")


def test_an_interrupted_calibration_resumes_and_gives_the_same_file(text, out, cache_dir, monkeypatch, caplog):
    def interrupt(task, done, total):
        if task == "Calibrating" and done > total / 2:
            raise KeyboardInterrupt

    def run(**options):
        convert(fixture_path("models/llama/checkpoint"), out, calibration=text, cache_dir=cache_dir, **options)
        return out.read_bytes()

    expected = run(quantize="q4_0")
    monkeypatch.setattr(journal, "_LEAST_SECONDS", 0)
    monkeypatch.setattr(journal, "_WORK_PER_SAVE", 0)
    monkeypatch.setattr(stages, "_TAPE_MEMORY", 1000)
    for interrupted, resumes in (("q4_0", True), ("q4_1", False)):
        with listening(interrupt), pytest.raises(KeyboardInterrupt):
            run(quantize=interrupted)
        assert out.read_bytes() == expected
        reports = []
        with listening(lambda task, done, total: reports.append(done / total) if task == "Calibrating" else None):  # noqa: B023
            assert run(quantize="q4_0") == expected
        assert (reports[0] > 0.5) == resumes
        assert not list(cache_dir.glob("calibrations/*.folder"))
    assert [record.levelno for record in caplog.records if "goes on" in record.message] == [logging.WARNING]


def test_the_model_writes_its_own_text(out):
    plain = divergence(*convert(LLAMA, out, quantize="q4_0"), LLAMA)
    invoke("convert", LLAMA, out, "--quantize=q4_0", "--calibration=self", "--calibration-tokens=1024", "--threads=1")
    assert divergence(out, LLAMA) < plain


def test_a_size_is_met_and_spent_where_it_matters(text, out, tmp_path):
    file = read_gguf(LLAMA)
    faint = Tensor.from_array("", file.tensors["blk.1.ffn_down.weight"].to_array() / 100, TensorType.F16)
    original = write_gguf(tmp_path / "original.gguf", file.metadata, file.tensors | {"blk.1.ffn_down.weight": faint})
    size = convert(original, out, quantize="q5_1")[0].stat().st_size
    invoke("convert", original, out, f"--size={size}", "--calibration", text, "--threads=1")
    assert 0.98 * size < out.stat().st_size <= size
    tensors = read_gguf(out).tensors
    for part in ("gate", "up", "down"):
        assert tensors[f"blk.1.ffn_{part}.weight"].nbytes < tensors[f"blk.0.ffn_{part}.weight"].nbytes
    assert "size must be at least" in invoke("convert", LLAMA, out, "--size=20K", status=1).stderr


def test_bytes_go_where_they_save_the_most_harm():
    shape = (32, 256)
    sizes = sizing.choices(shape)
    harms = {
        name: {kind: weight * 4 ** (-size / 1024) for kind, size in sizes.items()}
        for name, weight in (("a", 1), ("b", 16))
    }
    chosen = sizing.allot(harms, dict.fromkeys(harms, shape), sizes[TensorType.Q3_K] + sizes[TensorType.Q5_K])
    assert [sizes[chosen[name]] for name in "ab"] == [sizes[TensorType.Q3_K], sizes[TensorType.Q5_K]]


@pytest.mark.peers
def test_an_encoder_is_calibrated_on_a_file_only(text, out):
    original = fixture_path("made/bert/model.gguf")
    convert(original, out, quantize="q4_0", calibration=text, threads=1)
    with Engine(original, device="reference") as exact, Engine(out, device="reference") as engine:
        vectors = [each.embed([PROSE[9000:9040]])[0] for each in (exact, engine)]
    assert np.corrcoef(*vectors)[0, 1] > 0.95
    with pytest.raises(OptionError, match="writes no text"):
        convert(original, out, quantize="q4_0", calibration="self")


@pytest.mark.peers
def test_a_quantised_source_is_calibrated_from_its_true_values(text, out):
    source = fixture_path("quantised-checkpoints/gptq-desc-act/checkpoint")
    assert divergence(*convert(source, out, quantize="q5_0", calibration=text, threads=1), source) < 0.01


def test_a_long_text_is_sampled_all_over():
    sequences = texts.sequences_of(list(range(1, 10_001)), [0], 101, 303)
    assert sequences[:, :2].tolist() == [[0, 1], [0, 4901], [0, 9901]]
    thinned = texts.thinned("a" * 10**6 + "b" * 10**6, 1024)
    assert thinned.count("a") == thinned.count("b") == 8192


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"calibration": "self"}, OptionError, "needs size, or a quantised type"),
        ({"calibration": "self", "quantize": "f16"}, OptionError, "needs size, or a quantised type"),
        ({"size": 1 << 20, "quantize": "q4_0"}, OptionError, "leave quantize out"),
        ({"size": "88M"}, OptionError, "whole number"),
        ({"calibration_tokens": 512, "quantize": "q4_0"}, OptionError, "needs calibration"),
        ({"calibration": "absent.txt", "quantize": "q4_0"}, InputError, "cannot read absent.txt"),
        ({"calibration": "short.txt", "quantize": "q4_0"}, InputError, "use a few thousand"),
    ],
)
def test_what_cannot_be_done_is_refused(options, error, message, out, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "short.txt").write_text("Mud")
    with pytest.raises(error, match=message):
        convert(LLAMA, out, **options)
    assert not out.exists()


def test_perplexity_measures_the_departure_from_a_reference(text):
    text.write_text(" ".join(f"{n} ovenbirds build {n * n} domes." for n in range(40)))

    def measure(model, *flags):
        flags = (*flags, "--context-length=256", "--chunks=2", "--device=reference", "--json")
        return json.loads(invoke("perplexity", model, text, *flags).stdout)

    original = fixture_path("quants/BF16.gguf")
    found = measure(fixture_path("quants/Q4_0.gguf"), "--reference", original)
    assert found["reference_perplexity"] == pytest.approx(measure(original)["perplexity"], rel=1e-3)
    # What `llama-perplexity -c 256 --chunks 2 --kl-divergence` printed for these files and this text.
    assert (found["kl_divergence"], found["top_token_agreement"]) == pytest.approx((0.021982, 0.65748), rel=1e-3)
    other = fixture_path("made/bert/model.gguf")
    assert (
        "another vocabulary"
        in invoke("perplexity", LLAMA, text, "--reference", other, "--context-length=32", status=1).stderr
    )
