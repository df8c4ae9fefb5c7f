"""From what the user typed to a file or folder on this machine."""

import glob
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from ovenbird.base.errors import ModelError, OptionError
from ovenbird.base.options import OPTIONS, Options
from ovenbird.formats.gguf import SHARD_NAME, read_gguf
from ovenbird.formats.open_file import FileStamp
from ovenbird.loading import hub
from ovenbird.loading.hub_files import Reference
from ovenbird.loading.model_formats import GGUF, MODEL_FORMS, MODEL_SUFFIXES, Format, format_of
from ovenbird.loading.named import NamedModel, find_named
from ovenbird.loading.ollama import store
from ovenbird.loading.ollama.modelfile import Modelfile
from ovenbird.loading.ollama.name import PREFIX, Name

# Where a model comes from: a file or folder, the hub, or Ollama's registry.
Origin = Path | Reference | Name


@dataclass(frozen=True)
class Source:
    """Where a model lies. It can be given wherever a model's name can.

    `name` is that of the weights. A model of Ollama's has a `manifest`, with what is kept outside their file.
    """

    name: str
    path: Path
    manifest: store.Manifest | None = None
    reference: Reference | None = None
    named: NamedModel | None = None

    def __fspath__(self) -> str:
        return str(self.path)

    @property
    def label(self) -> str:
        """What the user calls it."""
        return self.named.name if self.named else self.name

    @property
    def full_name(self) -> str:
        """What opens the weights, in any folder and whatever the named models are."""
        if self.manifest:
            return PREFIX + self.manifest.name
        return f"hf.co/{self.reference}" if self.reference else str(self.path.absolute())

    @cached_property
    def format(self) -> Format:
        return format_of(self.path)

    def metadata(self) -> Mapping[str, Any]:
        """What a GGUF file's header says. Other formats have no metadata until they are loaded."""
        return read_gguf(self.path).metadata if self.format is GGUF else {}

    def modelfile(self) -> Modelfile:
        """What its manifest and its named model say of how it answers."""
        own = Modelfile.of_manifest(self.manifest) if self.manifest else Modelfile()
        return own.under(self.named.keys) if self.named else own

    def stamps(self) -> tuple[FileStamp, ...]:
        """One for each file that the model is made from."""
        paths = {self.path, self.manifest.path} if self.manifest else {self.path}
        if self.path.is_dir():
            from ovenbird.loading.convert import CHECKPOINT_FILES

            paths = {path for pattern in (*CHECKPOINT_FILES, "*.safetensors") for path in self.path.glob(pattern)}
        elif shard := SHARD_NAME.fullmatch(self.path.name):
            paths.update(self.path.parent.glob(f"{glob.escape(shard['stem'])}-*-of-{shard['count']}.gguf"))
        return tuple(map(FileStamp, paths))


@dataclass(frozen=True)
class Wanted:
    """What a name means, whether or not that model is on this machine. `typed` is the name, less any named model."""

    typed: str
    origin: Origin
    named: NamedModel | None = None

    def find(self) -> Source | None:
        """The model, if it is here."""
        match self.origin:
            case Reference() as reference:
                path = hub.find(reference)
                return Source(str(reference), path, reference=reference, named=self.named) if path else None
            case Name() as name:
                if not (path := store.manifest_paths().get(name.key)):
                    return None
                manifest = store.read_manifest(path)
                return Source(self.typed.removeprefix(PREFIX), manifest.weights, manifest, named=self.named)
            case path:
                return Source(name_of(path), path, named=self.named)

    def options(self, given: Mapping[str, Any]) -> Options:
        """Those that were given, over a named model's own."""
        chosen = {**(self.named.options if self.named else {}), **given}
        return Options(**{name: value for name, value in chosen.items() if name in OPTIONS and value is not None})


def locate(model: str | os.PathLike[str], *, revision: str | None = None, must_run: bool = True) -> Source:
    """Find a model, and download one of the hub's if it is not here. `revision` is a branch, tag or commit there.

    Any word can be the name of a model in Ollama's registry, a mistyped one too, so only `pull` goes there.
    A model that `must_run` is judged by its headers before its weights are downloaded.
    """
    if isinstance(model, Source) and revision is None:
        return model
    wanted = resolve(model)
    if revision is not None:
        if not isinstance(wanted.origin, Reference):
            raise OptionError(f"revision applies to models on the hub, and {wanted.typed} is none", field="revision")
        wanted = replace(wanted, origin=wanted.origin.at(revision))
    if source := wanted.find():
        return source
    if not isinstance(reference := wanted.origin, Reference):
        cause = "no such file or folder, and no model of that name is on this machine"
        advice = f"`ovenbird list` shows those that are, and `ovenbird pull {wanted.typed}` asks Ollama's registry"
        raise ModelError(f"{wanted.typed}: {cause}; {advice}")
    from ovenbird.loading import preview  # slow to import

    repository = hub.Repository(reference)
    if must_run:
        preview.refuse_if_unrunnable(preview.describe_in_hub(repository, reference, Options()))
    return Source(str(reference), repository.download(reference), reference=reference, named=wanted.named)


def named_model(model: str | os.PathLike[str]) -> NamedModel | None:
    """The one that `resolve` would find."""
    if isinstance(model, Source):
        return model.named
    if not isinstance(model, str) or model.startswith(PREFIX) or os.path.lexists(_expanded(model)):
        return None
    return find_named(model)


def with_own_options(model: str | os.PathLike[str], given: Mapping[str, Any]) -> dict[str, Any]:
    """The options that the caller gave, over those of a named model. Nothing is downloaded."""
    own = named.options if (named := named_model(model)) else {}
    return {**given, **{name: value for name, value in own.items() if given.get(name) is None}}


def resolve(model: str | os.PathLike[str]) -> Wanted:
    """A path that exists comes first, then a named model, and then the hub's and Ollama's names."""
    if not isinstance(model, str | os.PathLike) or not (text := os.fspath(model)) or "\0" in text:
        raise ModelError(f"model must be {MODEL_FORMS}, not {model!r:.80}")
    if os.path.lexists(path := _expanded(text)):
        return Wanted(text, path)
    if not isinstance(model, str) and not text.startswith(PREFIX):
        raise _no_such_file(text)
    return resolve_name(text)


def resolve_name(text: str) -> Wanted:
    """As `resolve`, but the text itself is never taken for a path."""
    if text.startswith(PREFIX) or not (named := find_named(text)):
        return Wanted(text, origin_of(text))
    path = Path(named.source)
    if path.is_absolute() and not os.path.lexists(path):
        raise ModelError(f"{path}, the source of {named.name}: no such file or folder")
    return Wanted(named.source, path if path.is_absolute() else origin_of(named.source), named)


def name_of(path: Path) -> str:
    """What the model in a file or folder is called."""
    if path.is_dir():
        return path.resolve().name
    if shard := SHARD_NAME.fullmatch(path.name):
        return shard["stem"]
    return path.stem if path.suffix in MODEL_SUFFIXES else path.name


def origin_of(text: str) -> Reference | Name:
    """What a name means that is neither a path nor a named model's."""
    name = Name.parse(text.removeprefix(PREFIX))
    if text.startswith(PREFIX):
        if not name:
            raise ModelError(f"{text} is not a model's name; write ollama:NAME:TAG, as `ollama list` shows it")
        return name
    is_stored = name and name.key in store.manifest_paths()
    if reference := Reference.parse(text):  # `a/b` may be either's name, and the one that is here is meant
        return name if name and is_stored and not hub.find(reference) else reference
    is_like_path = text.lower().endswith((*MODEL_SUFFIXES, ".safetensors", ".json")) or (name and not name.has_address)
    if not name or (is_like_path and not is_stored):
        raise _no_such_file(text)
    return name


def _expanded(text: str) -> Path:
    return Path(os.path.expanduser(text))  # noqa: PTH111 (Path.expanduser raises for an unknown user)


def _no_such_file(text: str) -> ModelError:
    return ModelError(f"{text}: no such file or folder; a model is {MODEL_FORMS}")
