"""Which of a repository's files a name such as `owner/repo:Q8_0` means. The choices are llama.cpp's."""

import re
from collections.abc import Collection
from pathlib import PurePosixPath
from typing import NamedTuple
from urllib.parse import unquote

from ovenbird.base.errors import ModelError, OptionError
from ovenbird.formats.checkpoint import INDEX, WEIGHTS
from ovenbird.formats.gguf import SHARD_NAME
from ovenbird.loading.model_formats import MODEL_SUFFIXES

_HOST = r"(?:https?://)?(?:www\.)?(?:hf|huggingface)\.co/"
_REPOSITORY = r"\w[\w.-]{0,95}/\w[\w.-]{0,95}"
_REVISION = r"\w[\w.+-]{0,99}(?:/\w[\w.+-]{0,99}){0,4}"
_REFERENCE = re.compile(
    rf"(?:{_HOST})?(?P<repository>{_REPOSITORY})(?:@(?P<revision>{_REVISION}))?(?::(?P<pick>[\w./+-]{{1,255}}))?",
    re.ASCII,
)
_ADDRESS = re.compile(
    rf"{_HOST}(?P<repository>{_REPOSITORY})(?:/(?:tree|blob|resolve)/(?P<revision>[^/?#]+)(?:/(?P<path>[^?#]*))?|/)?"
    r"(?:\?(?:show_file_info=(?P<shown>[^&#]+))?[^#]*)?(?:#.*)?",
    re.ASCII,
)
_MODEL_FILE = re.compile(r".*\.(?:gguf|litertlm|task)|(?:.*/)?ggml-.*\.bin")
# Files that go with a model and are none themselves: projectors, drafters for speculation, and importance matrices.
_COMPANION_NAME = re.compile(r"(?i:mmproj)|mtp-|dflash-|dspark-|eagle3-|imatrix(?:[._]\w+)?\.gguf$|^imatrix")
_QUANTISATION = re.compile(r"[-._]((?:UD-)?(?:[IT]?Q|B?F|MXFP|int)(\d+)\w*)\.\w+$", re.IGNORECASE)
ASSISTANT = "-assistant"  # ends the name of the repository that has a Gemma 4 checkpoint's drafter
_DEFAULT_PICKS = ("Q4_K_M", "Q8_0")


class Reference(NamedTuple):
    """A repository and, for one with several models, a quantisation or a file's name.

    `revision` is a branch, a tag or a commit, and None for the main branch.
    """

    repository: str
    pick: str | None
    revision: str | None = None

    @classmethod
    def parse(cls, text: str) -> "Reference | None":
        if address := _ADDRESS.fullmatch(text):
            path = unquote(address["shown"] or address["path"] or "").strip("/")
            in_checkpoint = path.endswith((".safetensors", ".json", ".md"))
            reference = cls(address["repository"], path if path and not in_checkpoint else None)
            return reference.at(unquote(address["revision"] or "main"))
        parsed = _REFERENCE.fullmatch(text)
        if not parsed or (not parsed["pick"] and text.endswith((*MODEL_SUFFIXES, ".safetensors"))):  # a mistyped path
            return None
        pick = None if parsed["pick"] == "latest" else parsed["pick"]  # Ollama's clients add that to any name.
        return cls(parsed["repository"], pick).at(parsed["revision"] or "main")

    def at(self, revision: str) -> "Reference":
        if not isinstance(revision, str) or not re.fullmatch(_REVISION, revision, re.ASCII):
            raise OptionError(f"revision must be a branch, a tag or a commit, not {revision!r:.80}", field="revision")
        return self._replace(revision=None if revision == "main" else revision)

    def __str__(self) -> str:
        revision = f"@{self.revision}" if self.revision else ""
        return self.repository + revision + (f":{self.pick}" if self.pick else "")


def is_checkpoint(reference: Reference, listing: Collection[str]) -> bool:
    return not reference.pick and "config.json" in listing and (WEIGHTS in listing or INDEX in listing)


def model_files(listing: Collection[str]) -> dict[str, list[str]]:
    """Each model's file name, and the files that hold it: that one, or its shards."""
    models: dict[str, list[str]] = {}
    for file in sorted(listing):
        if _MODEL_FILE.fullmatch(file) and not _COMPANION_NAME.search(PurePosixPath(file).name):
            shard = SHARD_NAME.fullmatch(file)
            key = f"{shard['stem']}.gguf" if shard else file
            if key not in listing or not shard:  # some repositories hold a model both whole and in shards
                models[key] = _shard_names(shard["stem"], int(shard["count"])) if shard else [file]
    return models


def pick_files(reference: Reference, listing: Collection[str]) -> list[str]:
    """The one file, or all the shards, that `reference` names among a repository's files."""
    models = model_files(listing)
    if not models:
        if reference.pick:
            advice = f"for a checkpoint, name {reference.repository} alone and use `quantize`"
            raise ModelError(f"{reference}: the repository has no GGUF file or bundle; {advice}")
        raise ModelError(f"{reference} has no GGUF file, bundle, or config.json with safetensors; choose another")
    if reference.pick:
        matches = _matching(reference.pick, models)
    else:
        ggufs = {key: files for key, files in models.items() if key.endswith(".gguf")}
        preferred = [key for pick in _DEFAULT_PICKS for key in _matching(pick, ggufs)]
        matches = (preferred or list(ggufs))[:1] or list(models)
    if len(matches) == 1:
        return models[matches[0]]
    cause = "names more than one file" if matches else "matches no file"
    raise ModelError(f"{reference} {cause}; after the colon, name one of: {', '.join((matches or list(models))[:40])}")


def shortest_pick(file: str, listing: Collection[str]) -> str:
    """What to write after the colon for one of `model_files`: its quantisation, if that tells it from the others."""
    found = _QUANTISATION.search(file)
    return found[1] if found and _matching(found[1], model_files(listing)) == [file] else file


def base_name(file: str) -> str:
    """What the files of one model have in common: the name, less the shard, the quantisation and a companion's mark."""
    name = _unsharded(PurePosixPath(file).name)
    name = re.sub("^(?:mtp|eagle3)-|mmproj[-._]|[-._]?mmproj", "", name, flags=re.IGNORECASE)
    return _QUANTISATION.sub("", f"-{name}").removesuffix(".gguf").strip("-._").lower()


def rank_projectors(model: str, listing: Collection[str]) -> list[str]:
    """The image projectors at or above a model's folder, best first: the nearest, of its name, and of its precision."""
    return _rank_companions(model, listing, "(?i)mmproj")


def rank_drafters(model: str, listing: Collection[str]) -> list[str]:
    """The files of a model's own drafter, ranked as its projectors are."""
    return _rank_companions(model, listing, "mtp-") + _rank_companions(model, listing, "eagle3-")


def _rank_companions(model: str, listing: Collection[str], mark: str) -> list[str]:
    folders = PurePosixPath(model).parents
    candidates = [
        file
        for file in sorted(listing)
        if file.endswith(".gguf") and re.search(mark, PurePosixPath(file).name)
        if PurePosixPath(file).parent in folders
    ]

    def distance(file: str) -> tuple[int, bool, int]:
        depth = folders.index(PurePosixPath(file).parent)
        return depth, base_name(file) != base_name(model), abs(_bits(file) - _bits(model))

    return sorted(candidates, key=distance)


def _matching(pick: str, models: dict[str, list[str]]) -> list[str]:
    label = rf"(?:^|[-._/]){re.escape(pick)}"
    named = [key for key, files in models.items() if pick in (key, *files)]
    ending = [key for key in models if re.search(rf"(?<!UD){label}\.\w+$", key, re.IGNORECASE)]  # UD-Q4_K_M is another
    within = [key for key in models if re.search(rf"{label}[-./]", key, re.IGNORECASE)]
    return named or ending or within


def _bits(file: str) -> int:
    found = _QUANTISATION.search(_unsharded(file))
    return int(found[2]) if found else 0


def _unsharded(file: str) -> str:
    shard = SHARD_NAME.fullmatch(file)
    return f"{shard['stem']}.gguf" if shard else file


def _shard_names(stem: str, count: int) -> list[str]:
    return [f"{stem}-{number:05}-of-{count:05}.gguf" for number in range(1, max(count, 1) + 1)]
