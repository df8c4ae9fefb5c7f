"""Getting a model ready for use offline: saying whether it fits, downloading it, and converting it."""

from collections.abc import Callable
from contextlib import closing

from ovenbird.base.disk_cache import DiskCache, cache_key, owned_by
from ovenbird.base.errors import ModelError, OptionError
from ovenbird.base.options import Options
from ovenbird.base.sizes import readable_size
from ovenbird.loading import hub, hub_files, preview, unlisted
from ovenbird.loading.description import verdict
from ovenbird.loading.hub_files import Reference
from ovenbird.loading.ollama import store
from ovenbird.loading.ollama.name import Name
from ovenbird.loading.readers import describe_source, opening
from ovenbird.loading.remote_file import NetworkError
from ovenbird.loading.sources import Source, Wanted

Say = Callable[[str], object]


def describe(wanted: Wanted, options: Options) -> preview.Report:
    """What a pull would find. No weights are downloaded, and nothing is converted."""
    if source := wanted.find():
        return describe_source(source, options)
    if isinstance(wanted.origin, Reference):
        return preview.choose(hub.Repository(wanted.origin), wanted.origin, options)[1]
    from ovenbird.loading.ollama.registry import Registry

    assert isinstance(wanted.origin, Name)
    with closing(Registry(wanted.origin)) as registry:
        return preview.describe_in_registry(registry, options)


def pull(wanted: Wanted, options: Options, say: Say) -> Source:
    """`fetch` a model and `prepare` it, and note a checkpoint's type for `pulled_quantize`."""
    source = fetch(wanted, options, say)
    prepare(source, options)
    if not source.named:
        _note_quantize(source, options)
    return source


def fetch(wanted: Wanted, options: Options, say: Say) -> Source:
    """Download or update a model. One that cannot run is refused first. `say` gets sentences for the user."""
    source = None
    if isinstance(wanted.origin, Reference):
        source = _from_hub(wanted, wanted.origin, options, say)
    elif isinstance(wanted.origin, Name):
        _from_registry(wanted, wanted.origin, options, say)
    source = source or wanted.find()
    assert source
    if not source.named:
        unlisted.discard(source)
    return source


def prepare(source: Source, options: Options) -> None:
    """Do now whatever conversion the first start would."""
    if not source.format.speech:
        with opening(source, options) as reader:
            reader.prepare(source, options)
    elif options.quantize is not None and not source.named:
        cause = "--quantize can prepare only a language model's checkpoint"
        raise OptionError(f"{source.name} is here, but {cause}; leave it out")


def pulled_quantize(source: Source, cache: DiskCache) -> str | None:
    """The type that the last pull of a checkpoint converted it to."""
    noted = cache.load("pulls", _key(source))
    return None if noted is None else noted.tobytes().decode()


def _note_quantize(source: Source, options: Options) -> None:
    cache = DiskCache(options.cache_folder)
    if quantize := options.quantize:
        with owned_by(source.path):
            cache.store("pulls", _key(source), lambda file: file.write(quantize.encode()))
    else:
        for entry in cache.entries():
            if entry.path == cache.path("pulls", _key(source)):
                entry.remove()


def _key(source: Source) -> str:
    """It outlasts an update."""
    return cache_key(source.full_name if source.reference else str(source.path.resolve()))


def _from_hub(wanted: Wanted, reference: Reference, options: Options, say: Say) -> Source:
    repository = hub.Repository(reference)
    chosen, report = preview.choose(repository, reference, options)
    _announce(report, say)
    fits = report.get("memory", {}).get("fits", True)
    if not fits and not options.quantize and hub_files.is_checkpoint(reference, repository.sizes):
        say("with --quantize q8_0, weights of 16 bits take about half of that, and with q4_0 under a third")
    return Source(str(reference), repository.download(chosen), reference=chosen, named=wanted.named)


def _from_registry(wanted: Wanted, name: Name, options: Options, say: Say) -> None:
    from ovenbird.loading.ollama.registry import Registry

    here = store.manifest_paths().get(name.key)
    try:
        registry = Registry(name)
    except NetworkError as error:
        if not here:
            raise
        say(f"{name} is here, but could not be checked for an update: {error}")
        return
    with closing(registry):
        if here and _is_same_in_ollamas_store(wanted, registry.layers):
            say(f"{name} is up to date in Ollama's store, and is read from there")
            return
        if registry.missing_bytes:
            _announce(preview.describe_in_registry(registry, options), say)
        else:
            say(f"{name} has nothing new to download")
        registry.pull()


def _is_same_in_ollamas_store(wanted: Wanted, layers: list[store.Layer]) -> bool:
    try:
        source = wanted.find()
    except ModelError:  # It is damaged.
        return False
    if not source or not source.manifest or source.manifest.is_ours:
        return False
    names = {blob.name for blob in source.manifest.blobs.values() if blob.exists()}
    return all(layer.digest.replace(":", "-") in names for layer in layers if layer.kind != "license")


def _announce(report: preview.Report, say: Say) -> None:
    preview.refuse_if_unrunnable(report)
    download = f"{readable_size(report['download'])} to download" if report["download"] else "up to date"
    say(f"{report['name']} ({download}) {verdict(report)}")
