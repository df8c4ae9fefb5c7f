"""Which requests should meet the same prefix cache."""

import hashlib
import itertools
import json
from typing import Any

from ovenbird.server.errors import ApiError
from ovenbird.server.request import parse_json

_PROMPT_CHARACTERS = 256


def prefix_key(body: bytes) -> str:
    """Equal for all turns of one conversation, and for raw prompts that begin alike. Empty if anywhere will do.

    A conversation is known by its messages up to the first from the user. The system prompt alone would send a whole
    application to one replica, and each replica soon has that part cached anyway.
    """
    try:
        request = parse_json(body)
    except ApiError:
        return ""
    opening: Any
    match request:
        case {"prompt_cache_key": str(key)}:
            opening = key
        case {"messages": list(turns)} | {"input": [dict(), *_] as turns}:
            count = len(list(itertools.takewhile(_is_not_from_user, turns))) + 1
            opening = [_texts(turn) for turn in turns[:count]]
        case {"prompt": str() | list() as prompt}:
            opening = prompt[:_PROMPT_CHARACTERS]
        case _:
            return ""
    return hashlib.sha256(json.dumps([request.get("model"), opening], sort_keys=True).encode()).hexdigest()


def _texts(turn: object) -> list[Any]:
    """Without what clients change from turn to turn, as they move `cache_control` to the newest message."""
    content = turn.get("content") if isinstance(turn, dict) else None
    parts = content if isinstance(content, list) else [content]
    return [part.get("text") if isinstance(part, dict) else part for part in parts]


def _is_not_from_user(turn: object) -> bool:
    return not isinstance(turn, dict) or turn.get("role") != "user"
