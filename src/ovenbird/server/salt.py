"""Whose prompt a request is. Clients with different salts share no prefix, so none can learn another's from a hit."""

import json
import re
from contextlib import suppress

_LONGEST_USER_ID = 512  # at Anthropic
_JOINED_ID = re.compile(r"user_([0-9a-f]+)_account_([0-9a-f-]*)_session_[0-9a-f-]+")


def salt_of(cache_salt: object = None, user: object = None, safety_id: object = None, metadata: object = None) -> str:
    """Two requests have the same salt only if they agree in each of these fields."""
    user_id = metadata.get("user_id") if isinstance(metadata, dict) else None
    return json.dumps([cache_salt, user, safety_id, *_person(user_id)], sort_keys=True)


def _person(user_id: object) -> tuple[object, ...]:
    """Claude Code's id names a device, an account and a session, as JSON or joined by underscores.

    The session is left out: they all open with the same long prompt, which each would have to compute again.
    """
    if isinstance(user_id, str) and len(user_id) <= _LONGEST_USER_ID:
        if joined := _JOINED_ID.fullmatch(user_id):
            return joined.groups()
        with suppress(ValueError):
            match json.loads(user_id):
                case {"device_id": str(device), "session_id": str()} as fields:
                    return device, fields.get("account_uuid")
    return (user_id,)
