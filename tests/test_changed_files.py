"""Files that are cut short, overwritten or replaced while a model has them open."""

import io
import os
import shutil
import time
from pathlib import Path

import numpy as np
import pytest

from benchmarks.whisper_models import write_whisper_cpp
from ovenbird import Engine, ModelChangedError, Transcriber
from ovenbird.backends.cpu.weight_store import _Packer
from ovenbird.base import pread
from ovenbird.formats.open_file import OpenFile
from tests.engines import ADAPTER, prompt, tiny_engine
from tests.speech.sounds import tone
from tests.speech.toy import write_toy
from tests.support import DEVICES, fixture_path

pytestmark = pytest.mark.skipif(os.name != "posix", reason="Windows lets nobody rename over an open file")

GGUF = fixture_path("models/llama/model.gguf")
TOKENS = prompt(20)
MAPS = Path("/proc/self/maps")


def truncate(path):
    os.truncate(path, 100)


def overwrite(path):
    """With other weights of the same size."""
    content = path.read_bytes()
    half = len(content) // 2
    with path.open("r+b") as file:
        file.seek(half)
        file.write(content[half:][::-1])


def overwrite_keeping_times(path):
    before = path.stat()
    time.sleep(0.01)  # the file system's clock is coarse
    overwrite(path)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def touch(path):
    os.utime(path, (1, 1))


def rename_over(path):
    shutil.copy2(path, path.with_name("new"))
    path.with_name("new").replace(path)


def copied(source, folder):
    path = shutil.copyfile(source, folder / source.name)
    os.utime(path, (2, 2))  # so that a write within the same tick of the clock shows
    return path


def opened(path, **options):
    return Engine(path, threads=1, context_length=64, **options)


@pytest.fixture
def model(tmp_path):
    return copied(GGUF, tmp_path)


@pytest.mark.parametrize("spoil", [truncate, overwrite, overwrite_keeping_times, touch])
@pytest.mark.parametrize("device", DEVICES)
def test_a_model_that_was_written_to_raises(model, device, spoil):
    with opened(model, device=device) as engine:
        engine.logits(TOKENS)
        assert not engine.files_changed()
        spoil(model)
        assert engine.files_changed()
        with pytest.raises(ModelChangedError, match=r"model\.gguf was written to"):
            engine.logits(TOKENS[1:])


@pytest.mark.parametrize("spoil", [truncate, overwrite])
@pytest.mark.parametrize("device", ["cpu", "reference"])
def test_a_write_in_the_middle_of_a_step_raises(model, device, spoil):
    with opened(model, device=device) as engine:
        program = engine._runner.driver.program
        run = program.run
        program.run = lambda *arguments: spoil(model) or run(*arguments)
        with pytest.raises(ModelChangedError):
            engine.logits(TOKENS)


@pytest.mark.parametrize("spoil", [truncate, overwrite])
def test_a_write_while_the_weights_are_packed_raises(model, spoil, monkeypatch):
    pack = _Packer.pack

    def spoil_and_pack(packer, tensor, *rest):
        if tensor.file:
            spoil(model)
        pack(packer, tensor, *rest)
        assert not tensor.file, "the other weights were packed"

    monkeypatch.setattr(_Packer, "pack", spoil_and_pack)
    with pytest.raises(ModelChangedError):
        opened(model)


@pytest.mark.parametrize("spoil", [truncate, overwrite])
def test_a_draft_model_an_adapters_base_and_a_save(model, spoil):
    with tiny_engine(draft=model) as drafted, opened(model) as base:
        session = base.session()
        session.add_query_chunk(TOKENS)
        spoil(model)
        assert drafted.files_changed()
        with pytest.raises(ModelChangedError):
            drafted.complete(TOKENS, max_tokens=20, ignore_eos=True)
        with pytest.raises(ModelChangedError):
            base.session(lora=ADAPTER)
        with pytest.raises(ModelChangedError):
            session.save(io.BytesIO())


@pytest.mark.parametrize("spoil", [truncate, overwrite])
@pytest.mark.parametrize(("name", "quantize"), [("ggml.bin", None), ("", None), ("", "q8_0")])
def test_a_whisper_model(tmp_path, name, quantize, spoil):
    write_toy(tmp_path)
    write_whisper_cpp(tmp_path, tmp_path / "ggml.bin", "f16")
    with Transcriber(tmp_path / name, device="reference", quantize=quantize) as transcriber:
        assert not transcriber.files_changed()
        spoil(tmp_path / (name or "model.safetensors"))
        assert transcriber.files_changed()
        with pytest.raises(ModelChangedError):
            transcriber.transcribe(tone(0.3), language="en")


@pytest.mark.skipif(not MAPS.exists(), reason="needs Linux's list of maps")
@pytest.mark.parametrize(
    ("name", "device"), [*((GGUF, device) for device in DEVICES), (fixture_path("litert/llama-f32.task"), "cpu")]
)
def test_no_file_of_the_users_is_ever_mapped(tmp_path, name, device):
    with opened(copied(name, tmp_path), device=device) as engine:
        engine.complete(TOKENS, max_tokens=2)
        assert str(tmp_path) not in MAPS.read_text()


@pytest.mark.parametrize(
    "harmless", [rename_over, lambda path: path.chmod(0o400), lambda path: path.rename(path.with_name("moved"))]
)
def test_what_leaves_the_content_alone_is_harmless(model, harmless):
    with opened(model) as engine:
        expected = engine.logits(TOKENS)
        harmless(model)
        np.testing.assert_array_equal(engine.logits(TOKENS), expected)
        assert engine.files_changed() or harmless is not rename_over


def test_a_deleted_model_goes_on_and_counts_as_changed_once_another_has_its_name(model):
    with opened(model) as engine:
        model.unlink()
        assert engine.logits(TOKENS).any()
        assert not engine.files_changed()
        shutil.copyfile(GGUF, model)
        assert engine.files_changed()


@pytest.mark.parametrize(
    ("folder", "name", "replaced"),
    [
        ("split", "llama-00001-of-00003.gguf", "llama-00003-of-00003.gguf"),
        ("models/llama/checkpoint", "", "model.safetensors"),
        ("models/llama/checkpoint", "", "config.json"),
        ("vision/smolvlm", "model.gguf", "mmproj.gguf"),
    ],
)
def test_every_file_of_a_model_counts(tmp_path, folder, name, replaced):
    folder = shutil.copytree(fixture_path(folder), tmp_path / "model")
    with opened(folder / name, device="reference") as engine:
        assert not engine.files_changed()
        rename_over(folder / replaced)
        assert engine.files_changed()


def test_a_session_is_saved_after_another_process_has_used_an_old_cache_entry(tmp_path):
    checkpoint = fixture_path("models/llama/checkpoint")
    opened(checkpoint, device="reference", cache_dir=tmp_path).close()
    (entry,) = tmp_path.glob("models/*.entry")
    with opened(checkpoint, device="reference", cache_dir=tmp_path) as first:
        touch(entry)
        opened(checkpoint, device="reference", cache_dir=tmp_path).close()
        assert entry.stat().st_mtime > 1
        session = first.session()
        session.add_query_chunk(TOKENS)
        session.save(tmp_path / "saved")
        assert list(first.load_session(tmp_path / "saved").tokens) == list(session.tokens)
        assert not first.files_changed()


def test_a_disk_that_fails_raises(model):
    with opened(model) as engine:
        (file,) = engine._model.files
        write_only = os.open(model, os.O_WRONLY)
        os.dup2(write_only, file.descriptor)
        os.close(write_only)
        with pytest.raises(ModelChangedError, match="can no longer be read"):
            engine.logits(TOKENS)
        assert engine.files_changed()


@pytest.mark.parametrize("call", ["preadv", "fstat"])
def test_an_alarm_during_a_read_is_no_change(model, call, monkeypatch):
    def alarm(*_):
        raise TimeoutError

    file = OpenFile(model)
    with monkeypatch.context() as patch, pytest.raises(TimeoutError):
        patch.setattr(os, call, alarm)
        file.read(0, 4)
    assert file.read(0, 4) == b"GGUF"


def test_a_system_without_pread_gives_the_same_bits(model, monkeypatch, request):
    with opened(model) as engine:
        expected = engine.logits(TOKENS)
    monkeypatch.setattr(pread, "_POSIX", False)
    monkeypatch.delattr(os, "preadv")
    pread.native_pread.cache_clear()
    request.addfinalizer(pread.native_pread.cache_clear)
    with Engine(model, threads=2, context_length=64) as engine:
        np.testing.assert_array_equal(engine.logits(TOKENS), expected)
    assert OpenFile(model).whole.read() == model.read_bytes()
