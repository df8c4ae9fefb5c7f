"""What decides a batch's answers besides its lines, so that a second run can tell which answers still hold."""

import hashlib
import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

from ovenbird.base.disk_cache import DiskCache
from ovenbird.base.options import Options
from ovenbird.formats.mapped import MappedFile
from ovenbird.loading.sources import locate
from ovenbird.server.config import Models

# The other options change how fast an answer comes, or only its rounding.
_DECIDING_OPTIONS = ("chat_template", "quantize", "requantize", "cache_type")
_MODEL_SUFFIXES = (".safetensors", ".json", ".jinja", ".model")


@dataclass(frozen=True)
class Work:
    """`digest` covers the models' content and the flags. `context_length` matters only to an answer that reached it."""

    digest: str
    context_length: int | None = None

    @classmethod
    def of(cls, models: Models) -> Self:
        cache = DiskCache(Options(cache_dir=models.options.get("cache_dir")).cache_folder)
        settings = dict(models.defaults)
        adapters = {**models.adapter, "": settings.pop("lora", None)}
        sources = [source for source in (models.model, models.embedding_model) if source]
        described = {
            "models": [_content(locate(source).path, cache) for source in sources],
            "adapters": {name: _content(Path(path).expanduser(), cache) for name, path in adapters.items() if path},
            "options": {name: models.options[name] for name in _DECIDING_OPTIONS if name in models.options},
            "settings": settings,
            "truncate": models.truncate,
        }
        digest = hashlib.sha256(json.dumps(described, sort_keys=True).encode()).hexdigest()
        return cls(digest[:24], models.options.get("context_length"))

    def stamp(self) -> dict[str, Any]:
        """What an answer's record keeps under `work`."""
        return asdict(self)

    def would_repeat(self, record: dict[str, Any]) -> bool:
        """Whether an earlier run's answer is one that this run could give."""
        match record:
            case {"work": {"digest": digest}} if digest != self.digest:
                return False
            case {"work": {"context_length": int(room)}, "response": {"body": {"usage": {"total_tokens": int(used)}}}}:
                return used < room or room == self.context_length
        return True  # The first release wrote no `work`, and its answers are trusted.


def _content(path: Path, cache: DiskCache) -> list[str]:
    """The digests of a file, or of a checkpoint's or an adapter's files."""
    if not path.is_dir():
        return [MappedFile(path, cache).digest]
    files = sorted(file for file in path.iterdir() if file.suffix in _MODEL_SUFFIXES and file.stat().st_size)
    return [MappedFile(file, cache).digest for file in files]
