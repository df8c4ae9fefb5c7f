import hashlib
import os
import shutil
import struct
import time
import tracemalloc

import gguf
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ovenbird import ModelError
from ovenbird.base.disk_cache import DiskCache
from ovenbird.formats import open_file
from ovenbird.formats.gguf import read_gguf
from tests.support import fixture_path, unmap_dropped_files

STRING, ARRAY, UINT32 = 8, 9, 4
SHARDS = [f"llama-{number:05}-of-00003.gguf" for number in (1, 2, 3)]


def text(value):
    return struct.pack("<Q", len(value.encode())) + value.encode()


def key(name, kind, payload):
    return text(name) + struct.pack("<I", kind) + payload


def array(kind, count, payload=b""):
    return struct.pack("<IQ", kind, count) + payload


def tensor(name="w", dimensions=(8, 2), kind=0, offset=0):
    return text(name) + struct.pack(f"<I{len(dimensions)}QIQ", len(dimensions), *dimensions, kind, offset)


def build(keys=(), tensors=(), version=3, data=bytes(128)):
    header = b"GGUF" + struct.pack("<IQQ", version, len(tensors), len(keys)) + b"".join([*keys, *tensors])
    return header + bytes(-len(header) % 32) + data


@pytest.fixture
def write(tmp_path):
    def write(content):
        (tmp_path / "model.gguf").write_bytes(content)
        return tmp_path / "model.gguf"

    return write


@pytest.fixture
def shards(tmp_path):
    return shutil.copytree(fixture_path("split"), tmp_path / "split")


@pytest.mark.parametrize("name", ["models/qwen35/model.gguf", "quants/Q6_K.gguf", "lora/adapter.gguf"])
def test_agrees_with_llama_cpps_reader(name):
    ours, theirs = read_gguf(fixture_path(name)), gguf.GGUFReader(fixture_path(name))
    metadata = {name: field.contents() for name, field in theirs.fields.items() if not name.startswith("GGUF.")}
    assert {k: v.tolist() if isinstance(v, np.ndarray) else v for k, v in ours.metadata.items()} == metadata
    assert list(ours.tensors) == [expected.name for expected in theirs.tensors]
    for found, expected in zip(ours.tensors.values(), theirs.tensors, strict=True):
        assert (found.type, found.shape[::-1]) == (expected.tensor_type, tuple(expected.shape))
        assert found.data.tobytes() == expected.data.tobytes()


@pytest.mark.parametrize("version", [2, 3])
def test_every_metadata_type(write, version):
    numbers = {0: ("B", 255), 1: ("b", -1), 2: ("H", 65535), 3: ("h", -2), 4: ("I", 2**32 - 1), 5: ("i", -3)}
    numbers |= {6: ("f", 0.5), 7: ("?", True), 10: ("Q", 2**64 - 1), 11: ("q", -4), 12: ("d", 0.1)}
    keys = [key("text", STRING, text("é🐦")), key("none", ARRAY, array(STRING, 0))]
    keys.append(key("nested", ARRAY, array(ARRAY, 2, array(STRING, 2, text("") + text("b")) + array(0, 1, b"\7"))))
    for kind, (code, value) in numbers.items():
        packed = struct.pack(f"<{code}", value)
        keys += [key(f"one.{kind}", kind, packed), key(f"two.{kind}", ARRAY, array(kind, 2, packed * 2))]
    metadata = read_gguf(write(build(keys, version=version))).metadata
    assert (metadata["text"], metadata["none"]) == ("é🐦", [])
    assert [list(inner) for inner in metadata["nested"]] == [["", "b"], [7]]
    for kind, (_, value) in numbers.items():
        assert (metadata[f"one.{kind}"], type(metadata[f"one.{kind}"])) == (value, type(value))
        assert metadata[f"two.{kind}"].tolist() == [value, value]


def test_strings_that_span_many_reads(write):
    strings = ["x" * length for length in (0, 300_000, *range(1500), 600_000, 1)]
    keys = [key("many", ARRAY, array(STRING, len(strings), b"".join(map(text, strings)))), key("after", 0, b"\7")]
    assert read_gguf(write(build(keys))).metadata == {"many": strings, "after": 7}


def test_a_files_own_alignment_places_the_data(write):
    header = build([key("general.alignment", UINT32, struct.pack("<I", 256))], [tensor(dimensions=(2,))], data=b"")
    file = read_gguf(write(header.ljust(256, b"\0") + struct.pack("<2f", 1, 2)))
    assert file.tensors["w"].to_array().tolist() == [1, 2]


DAMAGE = {
    "'w' has a zero dimension": build(tensors=[tensor(dimensions=(8, 0))]),
    "general.alignment must be a power of two": build([key("general.alignment", UINT32, bytes(4))]),
    "'name' claims 9,223,372,036,854,775,808 bytes": build([key("name", STRING, struct.pack("<Q", 2**63))]),
    "'tokens' runs past the end": build([key("tokens", ARRAY, array(STRING, 3, struct.pack("<Q", 2**63)))]),
    "'tokens' claims": build([key("tokens", ARRAY, array(STRING, 2**40))]),
    "'scores' runs past the end": build([key("scores", ARRAY, array(6, 2**62))]),
    "'deep' nests arrays": build([key("deep", ARRAY, array(ARRAY, 1) * 5000)]),
    "'odd' has the unknown value type 99": build([key("odd", 99, b"")]),
    "'a' appears twice": build([key("a", 0, b"\0")] * 2),
    "'w' appears twice": build(tensors=[tensor(), tensor(offset=64)]),
    "'w' has an offset and size that end at": build(tensors=[tensor(offset=2**40)]),
    "partly downloaded": build(tensors=[tensor(dimensions=(2**62, 2**62))]),
    "'v' has an offset inside": build(tensors=[tensor(), tensor("v", offset=32)]),
    "no multiple of the alignment": build(tensors=[tensor(offset=4)]),
    "'w' claims 5 dimensions": build(tensors=[tensor(dimensions=(1,) * 5)]),
    "Q8_0 blocks of 32": build(tensors=[tensor(kind=8)]),
    "unsupported weight type Q4_0_4_4": build(tensors=[tensor(kind=31)]),
    "unsupported weight type number 200": build(tensors=[tensor(kind=200)]),
    "tensor count claims": b"GGUF" + struct.pack("<IQQ", 3, 2**60, 0),
    "version is 1": build(version=1),
    "big-endian": build(version=3 << 24),
    "is empty": b"",
    "not a GGUF file": b"<!DOCTYPE html>",
    "GGML format": b"tjgg" + bytes(40),
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n",
}


@pytest.mark.parametrize("message", DAMAGE)
def test_damage_is_named_in_little_memory(write, message):
    path = write(DAMAGE[message])
    tracemalloc.start()
    with pytest.raises(ModelError) as raised:
        read_gguf(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert str(path) in str(raised.value)
    assert message in str(raised.value)
    assert peak < 1 << 20


@pytest.mark.parametrize("share", [0.0001, 0.01, 0.5, 0.999])
def test_a_partial_download_says_so(write, share):
    content = fixture_path("models/llama/model.gguf").read_bytes()
    with pytest.raises(ModelError, match="partly downloaded"):
        read_gguf(write(content[: int(len(content) * share)]))


@pytest.mark.skipif(os.name != "posix", reason="needs a FIFO")
def test_a_pipe_is_refused_without_waiting(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(ModelError, match="not a regular file"):
        read_gguf(tmp_path / "pipe")


SMALL = build(
    [
        key("general.alignment", UINT32, struct.pack("<I", 32)),
        key("split.count", 2, b"\1\0"),
        key("tokens", ARRAY, array(STRING, 2, text("a") + text("bc"))),
        key("nested", ARRAY, array(ARRAY, 1, array(5, 1, bytes(4)))),
    ],
    [tensor(), tensor("v", (32,), 8, 64)],
)


@settings(max_examples=400)
@given(st.lists(st.tuples(st.integers(0, len(SMALL) - 129), st.binary(min_size=1, max_size=8)), max_size=3))
def test_any_damage_gives_a_usable_file_or_a_model_error(tmp_path_factory, edits):
    content, path = bytearray(SMALL), tmp_path_factory.getbasetemp() / "fuzzed.gguf"
    for position, patch in edits:
        content[position : position + len(patch)] = patch
    path.write_bytes(content)
    try:
        file = read_gguf(path)
    except ModelError as error:
        assert str(path) in str(error)
    else:
        assert sum(tensor.data.nbytes for tensor in file.tensors.values()) <= len(content)
        assert all(len(list(value)) == len(value) for value in file.metadata.values() if hasattr(value, "__len__"))


@pytest.mark.parametrize("shard", SHARDS)
def test_any_shard_opens_the_whole_model(shard):
    split, whole = read_gguf(fixture_path(f"split/{shard}")), read_gguf(fixture_path("models/llama/model.gguf"))
    assert split.metadata["llama.block_count"] == 2
    assert split.digest() == read_gguf(fixture_path(f"split/{SHARDS[0]}")).digest()
    assert {name: tensor.data.tobytes() for name, tensor in split.tensors.items()} == {
        name: tensor.data.tobytes() for name, tensor in whole.tensors.items()
    }


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda path: path.unlink(), "is missing"),
        (lambda path: path.write_bytes(DAMAGE["Git LFS pointer"]), "is a Git LFS pointer"),
        (lambda path: shutil.copy(path.with_name(SHARDS[1]), path), "not shard 3 of 3"),
    ],
)
def test_a_bad_shard_is_named(shards, spoil, message):
    spoil(shards / SHARDS[2])
    with pytest.raises(ModelError, match=f"{SHARDS[2]}.*{message}"):
        read_gguf(shards / SHARDS[0])


@pytest.mark.skipif(os.name != "posix", reason="needs links")
def test_a_link_to_a_shard_works_and_a_renamed_shard_is_explained(shards, tmp_path):
    (tmp_path / "link.gguf").symlink_to(shards / SHARDS[1])
    assert read_gguf(tmp_path / "link.gguf").path == shards / SHARDS[0]
    with pytest.raises(ModelError, match="must be named like"):
        read_gguf((shards / SHARDS[0]).rename(shards / "model.gguf"))


def test_the_digest_is_hashed_only_when_asked_and_once_for_each_content(write, tmp_path, monkeypatch):
    hashed, cache, hash_file = [], DiskCache(tmp_path / "cache"), open_file.OpenFile._hash
    monkeypatch.setattr(open_file.OpenFile, "_hash", lambda file: hashed.append(file.path) or hash_file(file))
    path = write(SMALL)
    file = read_gguf(path, cache)
    assert not hashed
    assert file.digest() == hashlib.sha256(SMALL).hexdigest()
    assert not cache.entries(), "a file this new could change again without a change to its times"

    monkeypatch.setattr(open_file, "_COARSEST_FILE_CLOCK_NS", 0)
    identities = {read_gguf(path, cache).tensors[name].digest for name in "wvw"}
    assert (len(identities), len(hashed)) == (2, 2)

    del file
    unmap_dropped_files()
    before = path.stat()
    time.sleep(0.02)
    write(SMALL[:-1] + b"\1")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert read_gguf(path, cache).tensors["w"].digest not in identities
