"""`ovenbird ps` and `ovenbird stop`, which ask a running server."""

from typing import Annotated, Any
from urllib.parse import quote

import typer

from ovenbird.base.errors import StateError
from ovenbird.base.sizes import readable_size
from ovenbird.cli.flags import JsonFlag
from ovenbird.cli.terminal import note, show, show_json, show_table
from ovenbird.server.config import Access, is_loopback

Host = Annotated[str, typer.Option(metavar="ADDRESS", help="The server's address.")]
Port = Annotated[int, typer.Option(metavar="N", min=1, max=65535, help="The server's port.")]
Key = Annotated[str | None, typer.Option(metavar="KEY", envvar="OVENBIRD_API_KEY", help="The server's key.")]

_PATIENCE_SECONDS = 60


def ps(host: Host = Access.host, port: Port = Access.port, api_key: Key = None, as_json: JsonFlag = False) -> None:
    """Show the models that a server has loaded, and what they are doing."""
    state = _ask(Access(host=host, port=port, api_key=api_key), "/api/ps")
    if as_json:
        show_json(state)
        return
    rows = [_row(model) for model in state["models"]] + [(name, *"---", "loading", "-") for name in state["loading"]]
    if rows:
        show_table(("name", "device", "memory", "context", "work", "unloads"), rows, numbers=(2, 3))
    else:
        note("no model is loaded; the server loads one when a request asks for it")
    note(f"the whole server takes {readable_size(state['process_memory'])}")


def stop(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A name that `ovenbird ps` shows.")],
    host: Host = Access.host,
    port: Port = Access.port,
    api_key: Key = None,
) -> None:
    """Have a server unload a model, once its requests have ended."""
    access = Access(host=host, port=port, api_key=api_key)
    _ask(access, "/api/ps")
    name = _ask(access, f"/v1/models/{quote(model, safe='')}")["id"]  # To a request, any name may mean the one model.
    _ask(access, "/api/generate", {"model": name, "keep_alive": 0, "stream": False})
    is_busy = any(loaded["name"] == name for loaded in _ask(access, "/api/ps")["models"])
    show(f"{name} will be unloaded when its requests have ended" if is_busy else f"{name} is unloaded")


def _ask(access: Access, path: str, body: object = None) -> Any:
    import httpx

    headers = {b"Authorization": f"Bearer {access.api_key}".encode()} if access.api_key else {}
    try:
        response = httpx.request(
            "GET" if body is None else "POST",
            access.url + path,
            json=body,
            headers=headers,
            timeout=_PATIENCE_SECONDS,
            trust_env=not is_loopback(access.host),
        )
        answer = response.json()
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        advice = "start one with `ovenbird serve`, or give its --host and --port"
        raise StateError(f"no server answers at {access.url} ({error}); {advice}") from error
    except ValueError:
        answer = None
    match answer:
        case {"error": {"message": message}} | {"error": message}:
            raise StateError(str(message))
        case dict() if path != "/api/ps" or "process_memory" in answer:
            return answer
    raise StateError(f"the server at {access.url} is not Ovenbird's; give the right --host and --port")


def _row(model: dict[str, Any]) -> tuple[str, ...]:
    context = f"{model['context_length']:,}" if model["context_length"] else "-"
    return model["name"], model["device"], readable_size(model["size"]), context, _work(model), _unloads(model)


def _work(model: dict[str, Any]) -> str:
    replies = model["replies"]
    reading = [reply for reply in replies if reply["processed_tokens"] < reply["prompt_tokens"]]
    parts = []
    if reading:
        done, total = (sum(reply[key] for reply in reading) for key in ("processed_tokens", "prompt_tokens"))
        parts.append(f"reading {done:,} of {total:,} prompt tokens")
    if writing := len(replies) - len(reading):
        written = sum(reply["completion_tokens"] for reply in replies)
        parts.append(f"writing {_counted(writing, 'reply', 'replies')} ({written:,} tokens so far)")
    if not model["requests"]:
        return "idle"
    return ", ".join([_counted(model["requests"], "request", "requests"), *parts])


def _unloads(model: dict[str, Any]) -> str:
    if (seconds := model["unloads_in"]) is None:
        return "never"
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    time = f"{hours}h{minutes:02}m" if hours else f"{minutes}m{seconds:02}s"
    return f"{time} after its work" if model["requests"] else f"in {time}"


def _counted(count: int, one: str, many: str) -> str:
    return f"{count} {one if count == 1 else many}"
