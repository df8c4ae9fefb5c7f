"""Every kind of model that hears, against transformers."""

import shutil

import numpy as np
import pytest

from ovenbird import Engine, InputError
from ovenbird.formats.gguf import read_gguf
from tests.cli.invoking import invoke
from tests.loading.test_convert import Checkpoint
from tests.media.cases import GREEDY, asking, check_reply, noise
from tests.media.clips import KINDS, case_of, chirps, hearing_engine, playing, record_windows
from tests.support import fixture_path, relative_error, write_gguf

OLLAMAS_NAMES = {
    "a.pre_encode.out": "mm.a.fc",
    "^a.input_projection": "^a.pre_encode.out",
    ".ln2.": ".layer_pre_norm.",
    "attn_pre_norm": "ln1",
    "attn_post_norm": "ln2",
    "attn_k_rel": "linear_pos",
}
# As Qwen publishes it, this writes the system message and the clips, and nothing else.
CLIPS_ONLY = (
    "<|im_start|>system\n{% for m in messages if m.role == 'system' %}{{ m.content }}{% endfor %}<|im_end|>\n"
    "<|im_start|>user\n{% for m in messages if m.content is not string %}{% for c in m.content if c.type == 'audio' %}"
    "<|audio_start|><|audio_pad|><|audio_end|>{% endfor %}{% endfor %}<|im_end|>\n"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def check_against_transformers(engine, kind, rows):
    check_reply(engine, case_of(kind)["messages"], np.load(fixture_path(f"audio-models/{kind}/expected.npz")), rows)


@pytest.mark.parametrize(
    ("form", "device"),
    [
        ("model.gguf", "cpu"),
        ("checkpoint", "reference"),
        pytest.param("checkpoint", "cpu", marks=pytest.mark.peers),
        pytest.param("model.gguf", "openvino", marks=pytest.mark.peers),
    ],
)
@pytest.mark.parametrize("kind", KINDS)
def test_ids_features_logits_and_continuation(kind, form, device, rows, monkeypatch):
    windows = record_windows(monkeypatch)
    with hearing_engine(kind, form, device=device) as engine:
        assert (engine.can_hear, engine.can_see) == (True, kind == "gemma4")
        check_against_transformers(engine, kind, rows)
    [features] = windows
    assert (
        relative_error(features, np.load(fixture_path(f"audio-models/{kind}/expected.npz"))["audio_features"]) < 0.003
    )


@pytest.mark.parametrize(("length", "seconds"), [("long", 10.33), ("short", 0.13)])
@pytest.mark.parametrize("kind", KINDS)
def test_clips_past_a_window_and_under_half_a_second(kind, length, seconds, rows):
    made = np.load(fixture_path("audio/clips.npz"))
    expected = {name: made[f"{kind}.{length}.{name}"] for name in ("tokens", "logits", "continuation")}
    with hearing_engine(kind) as engine:
        check_reply(engine, playing(chirps(seconds)), expected, rows)


def test_a_clip_too_long_for_gemma_is_heard_as_its_halves():
    sound = chirps(31)
    halves = [{"type": "audio", "audio": half} for half in np.split(sound, 2)]
    with hearing_engine("gemma4") as engine:
        whole = engine.chat(playing(sound, "Hi"), **GREEDY)
        apart = engine.chat([{"role": "user", "content": [*halves, {"type": "text", "text": "Hi"}]}], **GREEDY)
    assert whole.usage.prompt_tokens > 31 * 25
    assert whole.logprobs == apart.logprobs


def test_convert_writes_one_projector_with_both_towers(tmp_path, rows):
    invoke("convert", fixture_path("audio-models/gemma4/checkpoint"), tmp_path / "tiny.gguf")
    written = read_gguf(tmp_path / "mmproj-tiny.gguf").tensors
    by_llama_cpp = read_gguf(fixture_path("audio-models/gemma4/mmproj.gguf")).tensors
    assert {name: t.shape for name, t in written.items()} == {name: t.shape for name, t in by_llama_cpp.items()}
    with Engine(tmp_path / "tiny.gguf", device="reference") as engine:
        check_against_transformers(engine, "gemma4", rows)
        assert engine.chat(asking(noise()), max_tokens=1).usage.prompt_tokens > 200


def test_qwens_own_layout_of_its_checkpoint(tmp_path, rows):
    checkpoint = Checkpoint(tmp_path, source=fixture_path("audio-models/qwen3-asr/checkpoint"))
    text = checkpoint.config["text_config"]
    text["rope_theta"] = text.pop("rope_parameters")["rope_theta"]
    text["rope_scaling"] = {"rope_type": "default", "mrope_section": [6, 5, 5], "mrope_interleaved": True}
    classes = checkpoint.config["architectures"]
    checkpoint.write(
        "config.json", {"model_type": "qwen3_asr", "architectures": classes, "thinker_config": checkpoint.config}
    )

    def renamed(name):
        name = name.removeprefix("model.").replace("multi_modal_projector.linear_", "audio_tower.proj")
        return f"thinker.{name.replace('language_model', 'model')}"

    checkpoint.change_weights(lambda weights: {renamed(name): values for name, values in weights.items()})
    with Engine(checkpoint.folder, device="reference") as engine:
        check_against_transformers(engine, "qwen3-asr", rows)


def test_a_template_that_writes_clips_and_no_text():
    with hearing_engine(chat_template=CLIPS_ONLY) as engine:
        ids = engine.chat_tokens([{"role": "system", "content": "Oven"}, *playing(chirps(1))])
        marks = f"<|audio_start|>{'<|audio_pad|>' * 13}<|audio_end|>"
        prompt = f"<|im_start|>system\nOven<|im_end|>\n<|im_start|>user\n{marks}<|im_end|>\n<|im_start|>assistant\n"
        assert ids == engine.tokenizer.encode(prompt, parse_special=True)


def test_the_tower_inside_ollamas_file(tmp_path, rows):
    model, projector = (read_gguf(fixture_path(f"audio-models/gemma4/{name}.gguf")) for name in ("model", "mmproj"))
    tensors = dict(model.tensors)
    for name, tensor in projector.tensors.items():
        name = f"^{name}"
        for ours, theirs in OLLAMAS_NAMES.items() if name.startswith("^a.") else ():
            name = name.replace(ours, theirs)
        tensors[name[1:]] = tensor
    kept = ("block_count", "embedding_length", "attention.head_count")
    keys = {f"gemma4.{m}.{key}": projector.metadata[f"clip.{m}.{key}"] for m in ("audio", "vision") for key in kept}
    with Engine(write_gguf(tmp_path / "blob.gguf", {**model.metadata, **keys}, tensors), device="reference") as engine:
        check_against_transformers(engine, "gemma4", rows)


def test_gemma_12b_projects_the_samples_themselves(tmp_path, monkeypatch):
    matrix = np.random.default_rng(0).standard_normal((64, 640), np.float32)
    checkpoint = Checkpoint(tmp_path, source=fixture_path("audio-models/gemma4/checkpoint"))
    checkpoint.configure(["vision_config"], model_type="gemma4_unified", audio_config={"audio_embed_dim": 640})
    checkpoint.change_weights(
        lambda weights: (
            {name: values for name, values in weights.items() if "language_model" in name}
            | {"model.embed_audio.embedding_projection.weight": matrix}
        )
    )
    windows = record_windows(monkeypatch)
    with Engine(checkpoint.folder, device="reference") as engine:
        engine.chat(playing(chirps(0.5)), max_tokens=1)
    frames = np.pad(chirps(0.5), (0, 320)).reshape(13, 640)
    assert relative_error(windows[0], frames / np.sqrt((frames**2).mean(1, keepdims=True) + 1e-6) @ matrix.T) < 1e-4


def test_a_tower_that_cannot_run_leaves_the_other(tmp_path):
    projector = read_gguf(fixture_path("audio-models/gemma4/mmproj.gguf"))
    write_gguf(tmp_path / "mmproj.gguf", {**projector.metadata, "clip.audio.projector_type": "x"}, projector.tensors)
    with Engine(shutil.copyfile(fixture_path("audio-models/gemma4/model.gguf"), tmp_path / "model.gguf")) as engine:
        assert engine.can_see and not engine.can_hear
        with pytest.raises(InputError, match=r"cannot hear sound.*projector_type = 'x' is not supported"):
            engine.chat(playing(chirps(1)))


def test_settings_that_a_projector_cannot_hold_are_refused(tmp_path):
    checkpoint = Checkpoint(tmp_path, source=fixture_path("audio-models/qwen3-asr/checkpoint"))
    checkpoint.configure(audio_config=checkpoint.config["audio_config"] | {"n_window_infer": 400})
    with Engine(checkpoint.folder, device="reference") as engine, pytest.raises(InputError, match="n_window_infer"):
        engine.chat(playing(chirps(1)))
