import os
import shutil
import struct
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from ovenbird import ModelError, OptionError
from ovenbird.backends.batch import Batch, Span
from ovenbird.base.options import Options
from ovenbird.base.progress import listening
from ovenbird.loading import converted
from ovenbird.loading.model_formats import format_of
from ovenbird.loading.readers import load_model
from tests.support import DEVICES, expected_logits, fixture_path, relative_error

GGUF = fixture_path("models/llama/model.gguf")


@pytest.fixture
def checkpoint(tmp_path):
    return shutil.copytree(fixture_path("models/llama/checkpoint"), tmp_path / "tiny")


@pytest.fixture
def conversions(monkeypatch):
    targets, write_gguf = [], converted.write_gguf

    def recording(source, target, **more):
        targets.append(target)
        write_gguf(source, target, **more)

    monkeypatch.setattr(converted, "write_gguf", recording)
    return targets


def error_of(model, options):
    tokens, expected = expected_logits("llama")
    logits = model.compile(options).run(Batch([Span(tokens, 0, [range(1, 9)], len(tokens))]))["logits"]
    return relative_error(logits, expected)


@pytest.mark.parametrize(
    ("path", "name"),
    [
        ("models/llama/model.gguf", "model"),
        ("split/llama-00002-of-00003.gguf", "llama"),
        ("models/llama/checkpoint", "checkpoint"),
    ],
)
def test_every_form_gives_the_same_logits(path, name, options):
    model = load_model(fixture_path(path), options)
    assert model.name == name
    assert error_of(model, options) < 0.002


@pytest.mark.parametrize(
    ("path", "kind"),
    [
        ("models/llama/model.gguf", "gguf"),
        ("litert/llama-f32.task", "bundle"),
        ("litert/llama-int4b32.litertlm", "bundle"),
    ],
)
def test_the_kind_comes_from_the_content(path, kind, tmp_path):
    shutil.copyfile(fixture_path(path), tmp_path / "model.bin")
    assert format_of(tmp_path / "model.bin").name == kind


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("absent.gguf", "absent.gguf: no such file"),
        ("x" * 5000, "no such file"),
        ("", "model must be"),
        (None, "model must be"),
        (fixture_path("split"), "name one of its files: llama-00001"),
        (fixture_path("lora/peft"), "holds an adapter"),
        (fixture_path("models/llama/checkpoint/model.safetensors"), "name the folder"),
    ],
    ids=lambda value: str(value)[-20:],
)
def test_what_is_no_model_is_explained(model, message, options):
    with pytest.raises(ModelError, match=message):
        load_model(model, options)


def test_an_unsupported_architecture_or_weight_type_is_named(tmp_path, options):
    content, path = GGUF.read_bytes(), tmp_path / "model.gguf"
    path.write_bytes(content.replace(b"llama", b"rwkv9"))
    with pytest.raises(ModelError, match="'rwkv9' is not supported"):
        load_model(path, options)
    entry = b"blk.0.attn_q.weight" + struct.pack("<IQQ", 2, 128, 128)
    path.write_bytes(content.replace(entry + struct.pack("<I", 1), entry + struct.pack("<I", 9)))
    with pytest.raises(ModelError, match=r"Q8_1 of blk\.0\.attn_q"):
        load_model(path, options)


def test_quantize_is_refused_where_it_would_do_nothing():
    with pytest.raises(OptionError, match="quantize applies to checkpoints"):
        load_model(GGUF, Options(quantize="q4_0"))


def test_a_checkpoint_is_converted_once_however_many_ask(checkpoint, options, conversions):
    with ThreadPoolExecutor(3) as pool:
        digests = set(pool.map(lambda _: load_model(checkpoint, options).digest(), range(4)))
    assert (len(digests), len(conversions)) == (1, 1)


def test_a_changed_checkpoint_or_a_cut_entry_is_converted_again(checkpoint, options, conversions):
    assert load_model(checkpoint, options).defaults == {}
    (checkpoint / "generation_config.json").write_text('{"temperature": 0.6, "top_k": 20, "top_p": 7}')
    assert load_model(checkpoint, options).defaults == {"temperature": 0.6, "top_k": 20}
    conversions[-1].write_bytes(conversions[-1].read_bytes()[:-1000])
    assert error_of(load_model(checkpoint, options), options) < 0.002
    assert len(conversions) == 3


def test_a_cache_that_cannot_be_written_is_only_a_warning(checkpoint, options, caplog):
    options.cache_folder.write_text("a file where the folder should be")
    assert error_of(load_model(checkpoint, options), options) < 0.002
    assert "cannot write to the cache" in caplog.text


def test_progress_goes_to_the_listener_and_is_not_printed(checkpoint, options, capfd):
    heard = []
    with listening(lambda *report: heard.append(report)):
        load_model(checkpoint, options)
    task, done, total = heard[-1]
    assert (task, done) == ("Converting tiny", total)
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("device", DEVICES)
def test_a_long_trained_context_takes_no_memory_until_it_is_used(device, tmp_path):
    entry, path = b"llama.context_length" + struct.pack("<I", 4), tmp_path / "long.gguf"
    path.write_bytes(GGUF.read_bytes().replace(entry + struct.pack("<I", 512), entry + struct.pack("<I", 1 << 20)))
    options, process = Options(device=device, threads=1), psutil.Process()
    error_of(load_model(GGUF, options), options)  # the backend's libraries are not the model's memory
    before = process.memory_info().rss
    model = load_model(path, options)
    program = model.compile(options)
    program.run(Batch([Span([5, 6], 0, [[1]])]))
    assert model.context_length == 1 << 20  # 512 MiB of keys and values
    assert process.memory_info().rss - before < 64 << 20


@pytest.mark.skipif(os.name != "posix", reason="Windows lets nobody change an open model")
def test_cp_over_an_open_model_is_an_error_and_a_rename_over_it_is_harmless(tmp_path, options):
    path = shutil.copyfile(GGUF, tmp_path / "model.gguf")
    other = fixture_path("models/qwen2/model.gguf")
    renamed_over = load_model(path, options)
    shutil.copyfile(GGUF, tmp_path / "new").replace(path)
    copied_over = load_model(path, options)
    copied_over.check_unchanged()
    shutil.copyfile(other, path)
    for call in (copied_over.check_unchanged, copied_over.digest, lambda: copied_over.compile(options)):
        with pytest.raises(ModelError, match=r"model\.gguf was written to"):
            call()
    path.write_bytes(b"")
    assert copied_over.vocabulary.encode("the") == renamed_over.vocabulary.encode("the")
    assert error_of(renamed_over, options) < 0.002


def test_a_table_that_is_only_looked_up_is_not_counted_as_resident(options):
    untied = load_model(GGUF, options)
    tied = load_model(fixture_path("models/gemma/model.gguf"), options)
    sizes = [{name: tensor.data.nbytes for name, tensor in model.file.tensors.items()} for model in (untied, tied)]
    assert untied.resident_bytes == sum(sizes[0].values()) - sizes[0]["token_embd.weight"]
    assert tied.resident_bytes == sum(sizes[1].values())
