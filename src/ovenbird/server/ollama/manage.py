"""/api/pull, /api/create, /api/copy and /api/delete, which need `serve --manage`.

A request gives only names. None is taken for a path, and none has a host but the hub's.
"""

import asyncio
import re
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, aclosing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from ovenbird import InputError, ModelError, OptionError
from ovenbird.base.cancellation import current_scope
from ovenbird.base.progress import listening
from ovenbird.loading import creating, hub_files, named, pulling, removal
from ovenbird.loading.ollama import own_store, store
from ovenbird.loading.ollama.modelfile import Modelfile
from ovenbird.loading.ollama.name import HOST, Name
from ovenbird.loading.remote_file import NetworkError, NotFoundError
from ovenbird.loading.sources import Source, Wanted, name_of, resolve_name
from ovenbird.server import limits
from ovenbird.server.catalog import Catalog
from ovenbird.server.errors import ApiError
from ovenbird.server.request import Answer, Json, List, Request, Shape
from ovenbird.server.served import Served
from ovenbird.server.workers import WORKERS, Workers

Say = Callable[[str], None]

_PROGRESS_SECONDS = 0.1
_FILE_NAME = re.compile(r"(\w[\w.+ -]{0,199}/)?\w[\w.+ -]{0,199}")

Digest = Annotated[str, Field(pattern=f"^{store.DIGEST.pattern}$")]
Files = Annotated[dict[str, Digest], Field(max_length=limits.MODEL_FILES)]
Text = Annotated[str, Field(max_length=limits.SCHEMA_BYTES)]


def check_manages(catalog: Catalog) -> None:
    if not catalog.models.manage:
        advice = "start it with `ovenbird serve --manage`, or use `ovenbird pull`, `create` and `rm`"
        raise ApiError(f"this server does not let requests download or change models; {advice}", status=403)


@contextmanager
def as_api_errors() -> Iterator[None]:
    try:
        yield
    except NotFoundError as error:
        raise ApiError(str(error), status=404) from None
    except NetworkError as error:
        raise ApiError(str(error), status=502) from None
    except (InputError, ModelError, OptionError) as error:
        raise ApiError(str(error)) from None
    except OSError as error:
        raise ApiError(f"the server cannot write its models: {error.strerror}", status=507) from error


class _Change(Request):
    """A request that changes the models on this machine."""

    HARMLESS = Request.HARMLESS | {"stream", "insecure", "name", "username", "password"}

    name: str = ""  # what `model` used to be called

    _last_event: Json | None = None

    @property
    def target(self) -> str:
        if not (name := self.model or self.name):
            raise ApiError("this is required", field="model")
        return name

    def heartbeat(self) -> Json | None:
        return self._last_event

    async def _working(self, work: Callable[[Say], object]) -> Answer:
        """Do blocking work, with its sentences and its progress as events. A hang-up ends it at its next report."""
        loop = asyncio.get_running_loop()
        events: asyncio.Queue[Json | None] = asyncio.Queue()

        def run() -> None:
            reported = 0.0
            scope = current_scope()

            def send(event: Json) -> None:
                if scope:  # A download may report from a thread of its own, where `checkpoint` does nothing.
                    scope.check()
                loop.call_soon_threadsafe(events.put_nowait, event)

            def report(task: str, done: int, total: int) -> None:
                nonlocal reported
                if done >= total or time.monotonic() > reported + _PROGRESS_SECONDS:
                    reported = time.monotonic()
                    send(_progress_event(task, done, total))

            with listening(report), as_api_errors():
                work(lambda sentence: send({"status": sentence}))

        with Workers().running(run) as future:  # It mostly waits, so it takes no turn from other requests.
            future.add_done_callback(lambda _: loop.is_closed() or loop.call_soon_threadsafe(events.put_nowait, None))
            while event := await events.get():
                self._last_event = event
                if self.streams:
                    yield event
            future.result()


class PushRequest(_Change):
    """A request to upload a model to a registry."""

    def answer(self, catalog: Catalog) -> Answer:
        raise ApiError("Ovenbird uploads no models, even with --manage", status=403)


class PullRequest(_Change):
    """A request to download or update a model."""

    stream: bool = True

    async def answer(self, catalog: Catalog) -> Answer:
        served = await catalog.look_up(self.target)
        if not served:
            check_manages(catalog)
        if catalog.models.manage and (wanted := _update_of(served) if served else await _wanted(self.target, "model")):
            if self.stream:
                yield {"status": "pulling manifest"}
            pulled: list[Served[Any]] = []
            async with aclosing(self._working(lambda say: pulled.append(_pull(wanted, catalog, say)))) as events:
                async for event in events:
                    yield event
            (served,) = pulled
        assert served
        yield {"status": "success", "model": served.name}


class Example(Shape):
    """A message that opens every conversation with a model."""

    role: Literal["system", "user", "assistant"]
    content: Text = ""


class CreateRequest(_Change):
    """A request for a named model, made from another model or from files that were sent to /api/blobs."""

    HARMLESS = _Change.HARMLESS | {"requires", "info"}
    NEUTRAL: ClassVar = {"modelfile": "", "path": "", "remote_host": "", "draft_quantize": ""}

    stream: bool = True
    base: str = Field("", alias="from")
    files: Files = Field({})
    adapters: Files = Field({})
    draft_files: Files = Field({})
    system: Text = ""
    template: Text = ""
    renderer: Text = ""
    parser: Text = ""
    license: Text | List[Text] = ""
    parameters: Json = Field({})
    messages: List[Example] = Field([], max_length=limits.MESSAGES)
    quantize: str = ""
    quantization: str = ""  # what `quantize` used to be called

    async def answer(self, catalog: Catalog) -> Answer:
        check_manages(catalog)
        await _check_new_name(self.target, catalog, "model")
        if bool(self.base) == bool(self.files):
            raise ApiError("a model is made either from another, or from files", field="from")
        served = await catalog.look_up(self.base) if self.base else None
        wanted = await _wanted(self.base, "from") if self.base and not served else None

        def create(say: Say) -> None:
            modelfile = self._modelfile()
            with ExitStack() as uploads:
                if self.files:
                    base, keys = _uploaded_model(uploads.enter_context(_laid_out(self.files)))
                else:
                    base, keys = _as_base(served or _pull(wanted, catalog, say))
                for key, files in (("lora", self.adapters), ("draft", self.draft_files)):
                    if files:
                        folder = uploads.enter_context(_laid_out(files))
                        keys[key] = str(folder / min(files) if len(files) == 1 else folder)
                if quantize := self.quantize or self.quantization:
                    keys["quantize"] = quantize.lower()
                creating.create(self.target, base, modelfile, keys, catalog.models.cache_options)
            catalog.look_again()

        async with aclosing(self._working(create)) as events:
            async for event in events:
                yield event
        yield {"status": "success"}

    def _modelfile(self) -> Modelfile:
        return Modelfile(
            system=self.system,
            template=self.template,
            renderer=self.renderer,
            parser=self.parser,
            license=self.license if isinstance(self.license, str) else "\n".join(self.license),
            parameters=self.parameters,
            messages=tuple(message.model_dump() for message in self.messages),
        )


class CopyRequest(_Change):
    """A request for a second name for a model."""

    source: str = ""
    destination: str = ""

    async def answer(self, catalog: Catalog) -> Answer:
        check_manages(catalog)
        await _check_new_name(self.destination, catalog, "destination")
        base, keys = _as_base(await catalog.named(self.source))

        def copy() -> None:
            with as_api_errors():
                creating.create(self.destination, base, Modelfile(), keys, catalog.models.cache_options)
            catalog.look_again()

        await WORKERS.run(copy)
        yield {"status": "success"}


class DeleteRequest(_Change):
    """A request to delete a named model, or what Ovenbird has downloaded of another."""

    METHOD = "DELETE"

    async def answer(self, catalog: Catalog) -> Answer:
        check_manages(catalog)
        name = self.target
        folder = catalog.models.cache_folder
        with as_api_errors():
            served = await catalog.look_up(name)
            if served and catalog.was_given(served):
                raise ApiError(f"{served.name} was named when the server was started, so it stays", status=409)
            if await WORKERS.run(named.is_named, name):
                await WORKERS.run(removal.remove_named, name, folder)
                await catalog.listing()
            else:
                await WORKERS.run(_delete_download, await catalog.named(name), catalog)
        yield {"status": "success"}


def _progress_event(task: str, done: int, total: int) -> Json:
    """Clients keep one bar for each `digest`. Work that has none, such as a conversion, goes by its name."""
    digest = getattr(task, "digest", None)
    status = f"pulling {digest[7:19]}" if digest else task
    return {"status": status, "digest": digest or task, "total": total, "completed": done}


async def _wanted(name: str, field: str) -> Wanted:
    """What a request may mean by a name that is not served yet."""
    refusal = ApiError(
        f"{name!r:.100} is no model's name; a request names no path or address, only NAME[:TAG] or OWNER/REPO[:QUANT]",
        field=field,
    )
    if "://" in name:
        raise refusal
    with as_api_errors():
        is_named = await WORKERS.run(named.is_named, name)
        try:
            wanted = await WORKERS.run(resolve_name, name)
        except ModelError:
            if is_named:
                raise
            raise refusal from None
    if not is_named and isinstance(wanted.origin, Name) and wanted.origin.host != HOST:
        raise refusal
    return wanted


def _update_of(served: Served[Any]) -> Wanted | None:
    """None for a file, and for a model from a registry that only the server's own user can name."""
    source = served.opener.source
    name = source.manifest and Name.parse(source.manifest.name)
    origin = name if name and name.host == HOST else source.reference
    return origin and Wanted(source.name, origin, source.named)


def _pull(wanted: Wanted | None, catalog: Catalog, say: Say) -> Served[Any]:
    assert wanted
    options = wanted.options(catalog.models.cache_options)
    try:
        source = pulling.fetch(wanted, options, say)
    except NotFoundError:
        # To Ollama's clients, OWNER/NAME is in its registry, and they have no way to say so.
        name = Name.parse(wanted.typed)
        if wanted.named or isinstance(wanted.origin, Name) or not name or name.host != HOST:
            raise
        say(f"the hub has no {wanted.typed}, so it is sought in Ollama's registry")
        source = pulling.fetch(replace(wanted, origin=name), options, say)
    catalog.look_again()
    for served in catalog.served.values():
        if _identity(served.opener.source) == _identity(source):
            pulling.prepare(source, wanted.options(served.opener.options))
            return served
    raise ModelError(f"{wanted.typed} is here, but is no model that this server can offer")


def _identity(source: Source) -> object:
    return source.path, source.manifest and source.manifest.path, source.named and source.named.name


async def _check_new_name(name: str, catalog: Catalog, field: str) -> None:
    try:
        creating.check_name(name)
    except InputError as error:
        raise ApiError(str(error), field=field) from None
    served = await catalog.look_up(name)
    if served and catalog.was_given(served) and not served.opener.source.named:
        raise ApiError(f"{name} was named when the server was started; choose another name", status=409)


def _as_base(served: Served[Any]) -> tuple[Source, Json]:
    """A served model, and the keys that keep what `--adapter` added to it."""
    return served.opener.source, {"lora": str(Path(served.settings["lora"]).absolute())} if served.base else {}


@contextmanager
def _laid_out(files: Mapping[str, str]) -> Iterator[Path]:
    if wrong := [name for name in files if not _FILE_NAME.fullmatch(name)]:
        raise InputError(f"{wrong[0]!r:.100} must be a file's name, in at most one folder; a request names no path")
    folder = own_store.lay_out(files)
    try:
        yield folder
    finally:
        removal.discard_upload(folder)


def _uploaded_model(folder: Path) -> tuple[Source, Json]:
    """A checkpoint, or else a model's file or shards with perhaps a projector."""
    if (folder / "config.json").exists():
        return Source(folder.name, folder), {}
    files = sorted(path for path in folder.rglob("*") if path.is_file() and path.suffix != ".json")
    projectors = [path for path in files if len(files) > 1 and creating.is_projector_file(path)]
    models = [path for path in files if path not in projectors]
    is_one = len(models) == 1 or len(hub_files.model_files([path.name for path in models])) == 1
    if not is_one or len(projectors) > 1:
        raise InputError("the files must be a checkpoint, or one model with at most one projector")
    return Source(name_of(models[0]), models[0]), {"mmproj": str(projectors[0])} if projectors else {}


def _delete_download(served: Served[Any], catalog: Catalog) -> None:
    source = served.opener.source
    download = Name.parse(source.manifest.name) if source.manifest else source.reference
    if not download:
        raise ApiError(f"{served.name} is a file of the server's user, which no request can delete", status=403)
    if source.manifest and not source.manifest.is_ours:
        advice = "`ollama rm` deletes it while Ollama's own server runs"
        raise ApiError(f"{served.name} is in Ollama's store, which Ovenbird never writes; {advice}", status=403)
    left = removal.remove_download(download, catalog.models.cache_folder).left
    catalog.look_again(forgetting=served)
    if any(_identity(other.opener.source) == _identity(source) for other in catalog.served.values()):
        raise ApiError(f"{served.name} was not Ovenbird's alone to delete; it left {'; '.join(left)}", status=409)
