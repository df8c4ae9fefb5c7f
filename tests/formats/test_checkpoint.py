import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import save, save_file

from ovenbird import ModelError
from ovenbird.formats.checkpoint import INDEX, WEIGHTS, read_checkpoint, read_json, read_safetensors, weight_files

VALUES = np.arange(-3, 3, dtype=np.float32).reshape(2, 3) / 4


def test_every_float_type_keeps_its_values(tmp_path):
    tensors = {"a": VALUES, "b": VALUES.astype(np.float16), "c": (VALUES.view(np.uint32) >> 16).astype(np.uint16)}
    content = save(tensors | {"position_ids": np.arange(4)})
    length = int.from_bytes(content[:8], "little")
    header = content[8 : 8 + length].replace(b'"U16"', b'"BF16"')  # which leaves the data unaligned, too
    (tmp_path / WEIGHTS).write_bytes(len(header).to_bytes(8, "little") + header + content[8 + length :])
    found = read_checkpoint(tmp_path)
    assert {name: tensor.type.name for name, tensor in found.items()} == {"a": "F32", "b": "F16", "c": "BF16"}
    assert all(np.array_equal(tensor.to_array(), VALUES) for tensor in found.values())


def test_shards_are_joined_and_a_missing_one_is_named(tmp_path):
    (tmp_path / INDEX).write_text(json.dumps({"weight_map": {"a": "one.safetensors", "b": "two.safetensors"}}))
    assert weight_files(tmp_path) == ["one.safetensors", "two.safetensors"]
    save_file({"a": VALUES}, tmp_path / "one.safetensors")
    with pytest.raises(ModelError, match=r"two\.safetensors"):
        read_checkpoint(tmp_path)
    save_file({"b": VALUES}, tmp_path / "two.safetensors")
    assert set(read_checkpoint(tmp_path)) == {"a", "b"}


@pytest.mark.parametrize("places", [None, {}, {"a": 1}, {"a": "../other.safetensors"}, {"a": "nul\0"}])
def test_an_index_must_name_files_beside_it(places, tmp_path):
    (tmp_path / INDEX).write_text(json.dumps({"weight_map": places}))
    with pytest.raises(ModelError, match="weight_map"):
        weight_files(tmp_path)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        (WEIGHTS, save({"a": VALUES})[:-1], "partly downloaded"),
        (WEIGHTS, b"\xff" * 16, "damaged"),
        (WEIGHTS, b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (WEIGHTS, save({"a.qweight": np.ones(4, np.int32)}), "type I32 of a.qweight is not supported"),
        ("pytorch_model.bin", b"PK", "pickled"),
    ],
)
def test_unusable_weights_are_explained(name, content, message, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ModelError, match=message):
        read_checkpoint(tmp_path)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_json_is_read_as_editors_save_it(encoding, tmp_path):
    (tmp_path / "config.json").write_text('{"name": "café"}\r\n', encoding=encoding)
    assert read_json(tmp_path / "config.json") == {"name": "café"}


@pytest.mark.parametrize(
    "content", [b"{", b"[]", b"[" * 100_000, b"\xff\xfe\xfd"], ids=["cut", "list", "deep", "bytes"]
)
def test_bad_json_is_a_model_error(content, tmp_path):
    (tmp_path / "config.json").write_bytes(content)
    with pytest.raises(ModelError, match=r"config\.json"):
        read_json(tmp_path / "config.json")


@settings(max_examples=300)
@given(st.dictionaries(st.integers(0, 119), st.sampled_from(b'\x00\xff019-,."[]{}F'), min_size=1, max_size=3))
def test_a_damaged_header_gives_tensors_or_a_model_error(tmp_path_factory, changes):
    content = bytearray(save({"a": VALUES, "b": VALUES[0]}))
    for place, value in changes.items():
        content[place] = value
    path = tmp_path_factory.mktemp("damaged") / WEIGHTS
    path.write_bytes(content)
    try:
        assert sum(tensor.to_array().size for tensor in read_safetensors(path).values()) == 9
    except ModelError as error:
        assert str(path) in str(error)
