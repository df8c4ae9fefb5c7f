"""GGUF files, whole or in shards. Weights stay in the file until a backend reads them."""

import hashlib
import re
from pathlib import Path
from typing import Any, NamedTuple

from ovenbird.base.disk_cache import DiskCache
from ovenbird.base.errors import ModelError
from ovenbird.formats.adjusted import with_adjustments
from ovenbird.formats.gguf_header import MAGIC, Placement, parse_header
from ovenbird.formats.model_file import ModelFile
from ovenbird.formats.open_file import OpenFile
from ovenbird.formats.tensor import Tensor, identity_within

SHARD_NAME = re.compile(r"(?P<stem>.*)-(?P<number>\d{5})-of-(?P<count>\d{5})\.gguf")
MAX_SHARDS = 1024

_GGML_MAGICS = (b"lmgg", b"fmgg", b"tjgg")


class _Shard(NamedTuple):
    file: OpenFile
    metadata: dict[str, Any]
    placements: list[Placement]

    def number(self, key: str, default: int) -> int:
        value = self.metadata.get(key, default)
        if type(value) is not int or value < 0:
            raise ModelError(f"{self.file.path}: {key} must be a whole number, not {value!r:.40}; the file is damaged")
        return value


def read_gguf(path: str | Path, cache: DiskCache | None = None) -> ModelFile:
    """Open a model at any of its shards. Only the headers are read; `cache` remembers the digest between runs."""
    opened = _open(Path(path), cache)
    count = opened.number("split.count", 1)
    shards = _gather(opened, count, cache) if count > 1 else [opened]
    files = [shard.file for shard in shards]

    def digest() -> str:
        digests = [file.digest for file in files]
        return digests[0] if len(files) == 1 else hashlib.sha256("".join(digests).encode()).hexdigest()

    tensors: dict[str, Tensor] = {}
    for file, _, placements in shards:
        content = file.content()
        for place in placements:
            if place.name in tensors:
                raise ModelError(f"{file.path}: tensor {place.name!r} appears twice: the file is damaged")
            data = content[place.start : place.stop]
            tensors[place.name] = Tensor(place.name, place.type, place.shape, data, identity_within(digest, place.name))
    first = shards[0]
    if count > 1 and (expected := first.number("split.tensors.count", len(tensors))) != len(tensors):
        raise ModelError(f"{first.file.path}: the shards hold {len(tensors)} of {expected} tensors; fetch them again")
    return ModelFile(first.file.path, first.metadata, with_adjustments(tensors, first.file.path), digest)


def _open(path: Path, cache: DiskCache | None) -> _Shard:
    file = OpenFile(path, cache)
    if any(file.starts_with(magic) for magic in _GGML_MAGICS):
        raise ModelError(f"{path} is in the GGML format that GGUF replaced; use a GGUF of the same model")
    if not file.starts_with(MAGIC):
        raise ModelError(f"{path} is not a GGUF file: it starts with {file.read(0, 16)!r}, not the magic {MAGIC!r}")
    return _Shard(file, *parse_header(file))


def _gather(opened: _Shard, count: int, cache: DiskCache | None) -> list[_Shard]:
    path = opened.file.path
    if count > MAX_SHARDS:
        raise ModelError(f"{path}: split.count is {count:,}, and the limit is {MAX_SHARDS:,}")
    name = SHARD_NAME.fullmatch(path.name) or SHARD_NAME.fullmatch((path := path.resolve()).name)
    if not name:
        raise ModelError(f"{path} is one of {count} shards, which must be named like NAME-00001-of-{count:05}.gguf")
    shards = []
    for index in range(count):
        sibling = path.with_name(f"{name['stem']}-{index + 1:05}-of-{count:05}.gguf")
        if not sibling.exists():
            raise ModelError(f"{sibling} is missing: it is shard {index + 1} of {count}, and all must be in one folder")
        shard = opened if sibling == path else _open(sibling, cache)
        if (shard.number("split.no", 0), shard.number("split.count", 1)) != (index, count):
            raise ModelError(f"{sibling}: split.no and split.count say that it is not shard {index + 1} of {count}")
        shards.append(shard)
    return shards
