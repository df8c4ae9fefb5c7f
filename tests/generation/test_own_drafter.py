"""Models with a drafter of their own, trained by tests/fixtures/make_drafters.py on a language that defeats lookup."""

import io
import json
import logging
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from ovenbird import Engine, ModelError, OptionError
from ovenbird.base.options import Options
from ovenbird.formats.gguf import read_gguf
from ovenbird.formats.tensor import Tensor
from ovenbird.generation.speculation.planner import Plan, Planner
from ovenbird.graph.passes.drafter import LOGITS
from ovenbird.loading import drafters
from ovenbird.loading.convert import convert_checkpoint
from ovenbird.loading.readers import load_model
from ovenbird.models.drafter import without_prediction_layers
from ovenbird.runtime.costs import StepCosts
from ovenbird.runtime.job import Job
from tests.cli.invoking import invoke
from tests.engines import TEMPLATE, memory_for, started
from tests.media.cases import conversation
from tests.support import fixture_path, relative_error, write_gguf

KINDS = ("qwen35", "qwen4exp", "glm47-flash", "gemma4", "eagle3")
GREEDY = {"temperature": 0, "max_tokens": 48}


def folder(kind):
    return fixture_path(f"drafters/{kind}")


def expected(kind, name):
    return np.load(folder(kind) / "expected.npz")[name]


def prompt(number=0):
    return expected("qwen35", "prompts")[number].tolist()


def engine_of(model, **options):
    path = folder(model) / "model.gguf" if model in KINDS else model
    return Engine(path, **{"threads": 1, "chat_template": TEMPLATE} | options)


def share_right(*replies):
    return sum(reply.usage.accepted_tokens for reply in replies) / sum(reply.usage.drafted_tokens for reply in replies)


def draft_three(monkeypatch):
    """Every draft is three guesses of the model's own drafter, whatever the clock says."""

    def plan(self, job, costs, to_beat):
        if self.drafter.free:
            return Plan(0, [])
        guesses = self.drafter.guesses(job)
        return Plan(np.inf, [guess.token for _, guess in zip(costs[1:4], guesses, strict=False)])

    monkeypatch.setattr(Planner, "plan", plan)
    monkeypatch.setattr(StepCosts, "shares", lambda self, jobs, most: [1.0] * (most + 1))


@pytest.fixture
def three(monkeypatch):
    draft_three(monkeypatch)


def drafter_logits(engine, tokens, known=40):
    """After each token past those that the model has run, with the drafter going on from its own hidden state."""
    driver, forward = engine._runner.driver, engine._runner.drafting
    job = Job(driver.new_sequence(tokens=tokens[:known]), known - 1)
    driver.run([job])
    features, rows = job.sequence.pages.features[known - 1], []
    for ahead, token in enumerate(tokens[known:]):
        logits, features = forward.guess(job, token, ahead, features, LOGITS)
        rows.append(logits.copy())
    return np.array(rows)


def assert_drafts_as_trained(engine, kind):
    logits = drafter_logits(engine, expected(kind, "tokens").tolist())
    assert relative_error(logits, expected(kind, "guesses")) < 0.003


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("form", ["model.gguf", "checkpoint"])
def test_the_drafters_logits_are_those_that_it_had_in_training(kind, form, tmp_path):
    draft = folder(kind) / "checkpoint-eagle3" if (kind, form) == ("eagle3", "checkpoint") else None
    with engine_of(folder(kind) / form, chunk_size=16, draft=draft) as engine:
        assert_drafts_as_trained(engine, kind)


@pytest.mark.parametrize(("kind", "file"), [("qwen35", "model"), ("glm47-flash", "model"), ("gemma4", "mtp-model")])
def test_the_reference_drafts_when_it_is_given_the_drafter(kind, file, tmp_path):
    drafter = folder(kind) / f"{file}.gguf" if kind == "gemma4" else split_off_drafter(kind, tmp_path)[1]
    with engine_of(kind, device="reference", draft=drafter) as engine:
        assert_drafts_as_trained(engine, kind)


@pytest.mark.parametrize("kind", KINDS[:-1])
def test_conversion_gives_the_tensors_and_counts_of_llama_cpps(kind, tmp_path):
    names = ("checkpoint-assistant", "mtp-model.gguf") if kind == "gemma4" else ("checkpoint", "model.gguf")
    convert_checkpoint(folder(kind) / names[0], tmp_path / "ours.gguf")
    ours, theirs = read_gguf(tmp_path / "ours.gguf"), read_gguf(folder(kind) / names[1])
    drafting = [name for name in theirs.tensors if kind == "gemma4" or name.startswith("blk.2.")]
    for name in (name for name in drafting if "down_inject" not in name):  # either way of storing those is read
        tensor = ours.tensors[name]
        np.testing.assert_allclose(
            tensor.to_array().ravel(), theirs.tensors[name].to_array().ravel(), 2e-3, err_msg=name
        )
    counts = [key for key in theirs.metadata if key.endswith(("block_count", "nextn_predict_layers", "length_out"))]
    assert [ours.metadata[key] for key in counts] == [theirs.metadata[key] for key in counts]


@pytest.mark.parametrize("kind", KINDS)
def test_drafts_are_mostly_right_and_change_no_reply(kind, three):
    cases = [GREEDY, {"temperature": 1.0, "max_tokens": 48}, GREEDY | {"regex": "[A-Za-z]{40}", "ignore_eos": False}]
    with engine_of(kind) as drafting, engine_of(kind, draft="off") as plain:
        streams = [started(drafting, prompt(n), logprobs=1, **case).stream() for n, case in enumerate(cases)]
        replies = [list(stream)[-1].reply for stream in streams]
        for number, (case, reply) in enumerate(zip(cases, replies, strict=True)):
            alone = started(plain, prompt(number), logprobs=1, **case).predict()
            assert (reply.tokens, reply.logprobs) == (alone.tokens, alone.logprobs)
    assert share_right(replies[0]) > 0.6 > share_right(replies[2])


def test_the_default_drafts_where_lookup_cannot():
    with engine_of("qwen35") as own, engine_of("qwen35", draft="lookup") as lookup:
        ours, looked_up = (started(engine, prompt(), **GREEDY).predict() for engine in (own, lookup))
    assert ours.tokens == looked_up.tokens
    assert ours.usage.accepted_tokens > looked_up.usage.accepted_tokens


def drafter_cache(session):
    runner, pages = session._generator._runner, session._sequence.pages
    with runner.driver.exclusive() as program:
        arrays = program.cache.read(0, pages.tables[0], 0, pages.length)
    return np.concatenate([array.reshape(len(array), -1) for name, array in arrays.items() if "draft" in name], 1)


@pytest.mark.parametrize("kind", ["qwen35", "glm47-flash"])
@pytest.mark.parametrize("way", ["prefix", "clone", "rewind", "file", "disk", "preempted"])
def test_the_drafters_cache_goes_wherever_the_models_does(kind, way, three, cache_dir):
    options = {"disk_cache": 1 << 24, "cache_dir": cache_dir} if way == "disk" else {}
    with engine_of(kind) as cold:
        text = prompt() + started(cold, prompt(), temperature=0, max_tokens=280).predict().tokens
    with engine_of(kind, **options) as engine:
        first = started(engine, text, temperature=0)
        first.predict()
        tokens = first.tokens
        again = first.predict()
        wanted = drafter_cache(first)
        if way == "clone":
            session = first.clone()
            session.rewind(len(tokens))
        elif way == "rewind":
            session = first
            session.rewind(len(tokens) - 5)
        elif way == "file":
            first.rewind(len(tokens))
            first.save(file := io.BytesIO())
            session = engine.load_session(io.BytesIO(file.getvalue()))
        elif way == "preempted":
            session = first
            engine._runner.driver._cache.evict(session._sequence)
        else:
            session = started(engine, tokens, temperature=0)
        if way != "disk":
            reply = session.predict()
            found = drafter_cache(session)
    if way == "disk":
        with engine_of(kind, **options) as engine:
            session = started(engine, tokens, temperature=0)
            reply = session.predict()
            found = drafter_cache(session)
    if way not in ("rewind", "preempted"):
        assert (reply.tokens, reply.usage.accepted_tokens) == (again.tokens, again.usage.accepted_tokens)
    length = min(len(found), len(wanted))
    assert (found[:length] != wanted[:length]).any(axis=1).sum() <= 2  # where a cache was cut, features are unknown
    assert (reply.usage.cached_tokens >= 256) == (way != "preempted")


@pytest.mark.parametrize("kind", ["qwen35", "glm47-flash"])
def test_a_saved_session_keeps_its_cache_with_or_without_the_drafter(kind, three, tmp_path, caplog):
    bare, _ = split_off_drafter(kind, tmp_path / "apart")
    (tmp_path / "apart/mtp-Tiny-F16.gguf").unlink()
    with engine_of(kind) as drafting, engine_of(kind, draft="off") as plain, engine_of(bare) as earlier:
        for saver, loader in (drafting, plain), (plain, drafting), (earlier, drafting):
            session = started(saver, prompt(), temperature=0)
            session.predict()
            session.save(file := io.BytesIO())
            reply = loader.load_session(io.BytesIO(file.getvalue())).predict()
            assert reply.tokens == session.predict().tokens
            assert reply.usage.cached_tokens == len(prompt()) + 11
    assert not caplog.records


@pytest.mark.parametrize("kind", ["qwen35", "gemma4"])
def test_an_adapter_changes_the_model_and_never_the_drafter_of_the_same_name(kind, three, tmp_path):
    name = "blk.1.attn_q.weight"
    model = read_gguf(folder(kind) / "model.gguf")
    rows, columns = model.tensors[name].shape
    random = np.random.default_rng(0)
    shapes = {f"{name}.lora_a": (2, columns), f"{name}.lora_b": (rows, 2)}
    tensors = {key: Tensor.from_array(key, 0.1 * random.standard_normal(shape)) for key, shape in shapes.items()}
    metadata = {"general.architecture": kind, "general.type": "adapter", "adapter.type": "lora"}
    adapter = write_gguf(tmp_path / "adapter.gguf", metadata | {"adapter.lora.alpha": 2.0}, tensors)
    with engine_of(kind) as drafting, engine_of(kind, draft="off") as plain:
        ours, theirs = (started(e, prompt(), lora=adapter, logprobs=0, **GREEDY).predict() for e in (drafting, plain))
        assert ours.logprobs == theirs.logprobs != started(plain, prompt(), logprobs=0, **GREEDY).predict().logprobs
    assert ours.usage.accepted_tokens > 0


def with_last_layer_as_drafter(source, target):
    model = read_gguf(source)
    name = model.metadata["general.architecture"]
    layers, width = (model.metadata[f"{name}.{key}"] for key in ("block_count", "embedding_length"))
    last = f"blk.{layers - 1}."
    added = {name.removeprefix(last): tensor for name, tensor in model.tensors.items() if name.startswith(last)}
    added["nextn.eh_proj.weight"] = Tensor.from_array("", np.hstack([np.eye(width)] * 2))
    added |= dict.fromkeys(("nextn.enorm.weight", "nextn.hnorm.weight"), Tensor.from_array("", np.ones(width)))
    metadata = model.metadata | {f"{name}.block_count": layers + 1, f"{name}.nextn_predict_layers": 1}
    tensors = {**model.tensors, **{f"blk.{layers}.{name}": tensor for name, tensor in added.items()}}
    return write_gguf(target, metadata, tensors)


def test_every_other_job_gives_what_it_gives_without_the_drafter(three, tmp_path):
    path = with_last_layer_as_drafter(fixture_path("models/qwen35moe/model.gguf"), tmp_path / "model.gguf")
    with engine_of(path) as drafting, engine_of(path, draft="off") as plain:
        np.testing.assert_array_equal(drafting.logits(prompt()), plain.logits(prompt()))
        np.testing.assert_array_equal(drafting.embed([prompt()]), plain.embed([prompt()]))
        ours, theirs = (started(engine, prompt(), prompt_logprobs=0).predict() for engine in (drafting, plain))
    assert (ours.tokens, ours.prompt_logprobs) == (theirs.tokens, theirs.prompt_logprobs)
    assert ours.usage.drafted_tokens > 0


def test_pictures_change_no_reply(three, tmp_path):
    seeing = fixture_path("vision/qwen35")
    path = with_last_layer_as_drafter(seeing / "model.gguf", tmp_path / "model.gguf")
    replies = []
    for draft in ("auto", "off"):
        with Engine(path, mmproj=seeing / "mmproj.gguf", threads=1, draft=draft) as engine:
            replies.append(engine.chat(conversation("qwen35"), temperature=0, max_tokens=16, logprobs=0))
    assert replies[0].logprobs == replies[1].logprobs and replies[0].usage.drafted_tokens > 16


def split_off_drafter(kind, into):
    """The model without its prediction layer, and that layer as llama.cpp's converter writes it by itself."""
    into.mkdir(exist_ok=True)
    whole = read_gguf(folder(kind) / "model.gguf")
    bare = without_prediction_layers(whole).tensors
    prefix = whole.metadata["general.architecture"]
    metadata = {key: value for key, value in whole.metadata.items() if "nextn" not in key}
    metadata |= {f"{prefix}.block_count": 2}
    metadata |= {key: value[:2] for key, value in metadata.items() if key.endswith("recurrent_layers")}
    own = {name: tensor for name, tensor in whole.tensors.items() if name not in bare or not name.startswith("blk.")}
    model = write_gguf(into / "Tiny-Q8_0.gguf", metadata, bare)
    return model, write_gguf(into / "mtp-Tiny-F16.gguf", whole.metadata, own)


def test_a_drafter_beside_the_model_is_taken_if_it_is_named_for_it(tmp_path):
    model, drafter = split_off_drafter("qwen35", tmp_path)
    other = shutil.copy(model, tmp_path / "Other-Q8_0.gguf")
    with engine_of(model) as engine:
        assert_drafts_as_trained(engine, "qwen35")
    with engine_of(other) as engine:
        assert engine._runner.drafting is None
    with engine_of(other, draft=drafter) as engine:
        assert_drafts_as_trained(engine, "qwen35")


@pytest.mark.parametrize("fault", ["cut", "other architecture", "other width", "missing tensor"])
def test_a_bad_drafter_is_passed_over_unless_it_was_asked_for(fault, tmp_path, caplog):
    model, drafter = split_off_drafter("qwen35", tmp_path)
    if fault == "cut":
        drafter.write_bytes(drafter.read_bytes()[:-1000])
    elif fault == "other architecture":
        shutil.copyfile(folder("gemma4") / "mtp-model.gguf", drafter)
    elif fault == "other width":
        shutil.copyfile(fixture_path("models/qwen35/model.gguf"), model)
    else:
        whole = read_gguf(folder("qwen35") / "model.gguf")
        kept = {name: each for name, each in whole.tensors.items() if name.startswith("blk.2.") and "hnorm" not in name}
        write_gguf(drafter, whole.metadata, kept)
    with caplog.at_level(logging.WARNING), engine_of(model) as engine:
        assert len(started(engine, prompt()).predict().tokens) == 12
    assert "goes without this drafter" in caplog.text
    with pytest.raises(ModelError, match="mtp-Tiny"):
        engine_of(model, draft=drafter)


def test_a_drafter_whose_file_is_emptied_while_open_fails_no_reply(tmp_path, three):
    model, drafter = split_off_drafter("qwen35", tmp_path)
    with engine_of(model) as engine, engine_of(model, draft="off") as plain:
        drafter.write_bytes(b"")
        assert started(engine, prompt()).predict().tokens == started(plain, prompt()).predict().tokens
        assert engine.files_changed()


def test_a_checkpoint_with_a_broken_drafter_converts_without_it(tmp_path, caplog):
    checkpoint = shutil.copytree(folder("qwen35") / "checkpoint", tmp_path / "checkpoint")
    weights = checkpoint / "model.safetensors"
    weights.write_bytes(weights.read_bytes().replace(b"mtp.fc.weight", b"mtp.xx.weight"))
    convert_checkpoint(checkpoint, tmp_path / "model.gguf")
    assert "without its drafter" in caplog.text
    assert not [name for name in read_gguf(tmp_path / "model.gguf").tensors if name.startswith("blk.2.")]


@pytest.mark.parametrize(
    ("kind", "form", "spare"),
    [
        ("glm47-flash", "checkpoint", ["model.layers.2.embed_tokens.weight", "model.layers.2.shared_head.head.weight"]),
        ("gemma4", "checkpoint-assistant", ["masked_embedding.centroids.weight", "masked_embedding.token_ordering"]),
    ],
)
def test_the_spare_tensors_of_published_drafters_are_left_out(kind, form, spare, tmp_path):
    checkpoint = shutil.copytree(folder(kind) / form, tmp_path / form)
    tensors = load_file(folder(kind) / form / "model.safetensors")
    tensors |= {name: np.zeros((288, 64), "i8" if "ordering" in name else "f2") for name in spare}
    save_file(tensors, checkpoint / "model.safetensors")
    for source, target in (checkpoint, "with.gguf"), (folder(kind) / form, "without.gguf"):
        convert_checkpoint(source, tmp_path / target, name="tiny")
    assert (tmp_path / "with.gguf").read_bytes() == (tmp_path / "without.gguf").read_bytes()


@pytest.mark.parametrize("layout", ["speculators", "nested"])
def test_other_layouts_of_an_eagle_checkpoint(layout, tmp_path):
    source = folder("eagle3") / "checkpoint-eagle3"
    config = json.loads((source / "config.json").read_text())
    layers = {"eagle_aux_hidden_state_layer_ids": config.pop("eagle_aux_hidden_state_layer_ids")}
    tensors = load_file(source / "model.safetensors")
    if layout == "nested":
        config["eagle_config"] = layers
    else:
        outer = {key: config.pop(key) for key in ("draft_vocab_size", "architectures")}
        config = outer | layers | {"transformer_layer_config": config, "norm_before_residual": False}
        tensors = {name.replace("midlayer", "layers.0"): values for name, values in tensors.items()}
        tensors["embed_tokens.weight"] = (
            read_gguf(folder("eagle3") / "model.gguf").tensors["token_embd.weight"].to_array()
        )
    (tmp_path / "config.json").write_text(json.dumps(config))
    save_file(tensors, tmp_path / "model.safetensors")
    with engine_of("eagle3", draft=tmp_path) as engine:
        assert_drafts_as_trained(engine, "eagle3")


def test_an_eagle_drafter_of_another_model_is_refused():
    with pytest.raises(ModelError, match=r"eagle3-model\.gguf.*blk\.2\.out"):
        engine_of("glm47-flash", draft=folder("eagle3") / "eagle3-model.gguf")


def test_convert_keeps_an_assistant_beside_its_model(tmp_path):
    invoke("convert", folder("gemma4") / "checkpoint", tmp_path / "tiny.gguf")
    with engine_of(tmp_path / "tiny.gguf") as engine:
        assert_drafts_as_trained(engine, "gemma4")


def test_a_drafter_is_no_model_and_needs_our_kernels():
    assistant = folder("gemma4") / "mtp-model.gguf"
    with pytest.raises(ModelError, match="is a drafter"):
        Engine(assistant)
    with pytest.raises(OptionError, match="only on cpu"):
        engine_of("gemma4", device="openvino", draft=assistant)


def test_own_asks_for_the_drafter_that_the_default_would_find():
    with engine_of("qwen35", device="reference", draft="own") as engine:
        assert_drafts_as_trained(engine, "qwen35")
    with pytest.raises(OptionError, match="no drafter of its own"):
        engine_of(fixture_path("models/llama/model.gguf"), draft="own")


def test_few_pages_are_enough(three):
    with engine_of("qwen35", draft="off") as plain:
        wanted = [started(plain, prompt(n), **GREEDY).predict().tokens for n in range(3)]
    with engine_of("qwen35", cache_memory=memory_for("qwen35", 32) // 2, context_length=64) as engine:
        streams = [started(engine, prompt(n), **GREEDY).stream() for n in range(3)]
        assert [list(stream)[-1].reply.tokens for stream in streams] == wanted


@pytest.mark.parametrize("common", [[range(32, 100), range(104, 160)], [range(64)]], ids=["most", "few"])
def test_guesses_are_among_the_commonest_tokens_unless_the_text_has_many_others(common, three, monkeypatch):
    monkeypatch.setattr(drafters, "common_tokens", lambda *_: common)
    with engine_of("qwen35") as engine:
        forward, outputs = engine._runner.drafting, set()
        forward.guess = lambda *arguments, guess=forward.guess: (outputs.add(arguments[-1]), guess(*arguments))[1]
        reply = started(engine, prompt(), **GREEDY).predict()
    assert (outputs == {LOGITS}) == (len(common) == 1)
    assert share_right(reply) > 0.6


def test_the_commonest_tokens_include_characters_and_endings_wherever_they_lie():
    vocabulary = load_model(folder("qwen35") / "model.gguf", Options()).vocabulary
    assert drafters.common_tokens(vocabulary, 288) == []
    vocabulary.find = {".": 236_761}.get
    vocabulary.end_ids = {1, 262_000}
    assert drafters.common_tokens(vocabulary, 262_100) == [
        range(31_744),
        range(236_544, 237_568),
        range(261_120, 262_100),
    ]
