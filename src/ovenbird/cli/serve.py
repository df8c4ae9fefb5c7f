"""`ovenbird serve`"""

from typing import Annotated, Any

import typer

from ovenbird.base.errors import OptionError, needing_extra
from ovenbird.base.sizes import parse_size
from ovenbird.cli.flags import ENGINE, SETTINGS, Flag, pairs, with_flags, without
from ovenbird.cli.terminal import note
from ovenbird.server.config import DISK_CACHE_BYTES, Access, Models, is_loopback, parse_duration

MODELS = {
    "alias": Flag(str, "The name that clients call MODEL by.", "NAME"),
    "embedding_model": Flag(str, "Also serve this model, for /v1/embeddings.", "MODEL"),
    "adapter": Flag(list[str], "Serve a LoRA adapter of MODEL under a name; may be repeated.", "NAME=PATH", pairs),
    "truncate": Flag(bool, "Cut texts that are too long to embed or rerank, instead of refusing them."),
}
# Defaults for what a request leaves out: every setting, but for those that only a request can decide.
DEFAULTS = without(
    SETTINGS,
    *("logprobs", "prompt_logprobs", "tools", "tool_choice", "parallel_tool_calls", "continue_final_message"),
    "cache_salt",
)
_SERVING = {
    "speech_model": Flag(str, "Also serve this speech model, for /v1/audio and /v1/realtime.", "MODEL"),
    "speech_quantize": Flag(str, "Quantise the speech model; q8_0 is the fastest.", "TYPE"),
    "manage": Flag(bool, "Let requests pull, create, copy and delete models by name, and serve all that are here."),
    "memory": Flag(str, "The most for all models together, such as 12G. Default: what is free.", "SIZE", parse_size),
    "disk_cache": Flag(
        str,
        f"The most computed prefixes to keep on disk, encrypted; 0 is off. Default: {DISK_CACHE_BYTES >> 30}G.",
        "SIZE",
        lambda typed: 0 if typed == "0" else parse_size(typed),
    ),
    "keep_alive": Flag(
        str,
        "How long an idle model stays loaded; -1 is for ever. Default: 5m, and for ever for a single MODEL.",
        "TIME",
        parse_duration,
    ),
}
_MODELS_HELP = "Files, folders, or names as `run` takes them. Default: all that `ovenbird list` shows."


def _option(summary: str, metavar: str, **rules: Any) -> Any:
    return typer.Option(help=summary, metavar=metavar, **rules)


@with_flags(others=MODELS | _SERVING, options=without(ENGINE, "disk_cache"), defaults=DEFAULTS)
def serve(
    models: Annotated[list[str] | None, typer.Argument(metavar="[MODEL]...", help=_MODELS_HELP)] = None,
    host: Annotated[str, _option("The address to listen on.", "ADDRESS")] = Access.host,
    port: Annotated[int, _option("0 takes any free port.", "N", min=0, max=65535)] = Access.port,
    api_key: Annotated[str | None, _option("Require this key.", "KEY", envvar="OVENBIRD_API_KEY")] = None,
    allow_host: Annotated[list[str] | None, _option("Accept this Host header; may be repeated.", "NAME")] = None,
    allow_origin: Annotated[list[str] | None, _option("Allow CORS from this origin; may be repeated.", "URL")] = None,
    max_requests: Annotated[int, _option("Answer 429 beyond this many at once.", "N", min=1)] = Access.max_requests,
    drain_seconds: Annotated[int, _option("How long SIGTERM waits for replies.", "N", min=1)] = Access.drain_seconds,
    replicas: Annotated[int | None, _option("Run this many copies on Ray Serve.", "N", min=1)] = None,
    ray_address: Annotated[str | None, _option("A running Ray cluster. Default: start one here.", "ADDRESS")] = None,
    *,
    others: dict[str, Any],
    options: dict[str, Any],
    defaults: dict[str, Any],
) -> None:
    """Serve OpenAI's, Anthropic's and Ollama's APIs, and a chat page."""
    if api_key is not None and (not api_key or api_key != api_key.strip()):
        raise OptionError("--api-key is empty, or begins or ends with a space, so no client could send it")
    if others.get("manage") and (replicas or ray_address):
        raise OptionError("--manage changes one machine's models, so it cannot go with --replicas or --ray-address")
    others = {"disk_cache": DISK_CACHE_BYTES, "serves_pulled_copies": True, **others}
    first = models[0] if models else None
    served = Models(model=first, more_models=tuple(models or ())[1:], options=options, defaults=defaults, **others)
    access = Access(
        host=host,
        port=port,
        api_key=api_key,
        allowed_hosts=tuple(name.lower() for name in allow_host or ()),
        allowed_origins=tuple(origin.lower().rstrip("/") for origin in allow_origin or ()),
        max_requests=max_requests,
        drain_seconds=drain_seconds,
    )
    if api_key is None and not is_loopback(host):
        power = "use this server, and download and delete its models" if served.manage else "use this server"
        note(f"warning: anyone who can reach {host} can {power}; --api-key keeps them out")

    def announce(url: str) -> None:
        note(f"serving {url}/v1, with a chat page at {url}")

    if replicas or ray_address:
        with needing_extra("ray", "serving with replicas", OptionError):
            from ovenbird.server.cluster import serve as cluster

            cluster.serve(served, access, announce, replicas=replicas or 1, address=ray_address)
    else:
        from ovenbird.server.http import standalone

        standalone.serve(served, access, announce)
