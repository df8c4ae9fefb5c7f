"""Hooks for schemathesis."""

import schemathesis

_SENSIBLE = {"messages": [{"role": "user", "content": "Hello"}], "input": "Hello", "prompt": "Hello", "model": "model"}


@schemathesis.hook
def map_body(context, body):
    """A random conversation is nearly always refused. Half get a sensible one, so that their other fields are used."""
    if not isinstance(body, dict) or len(str(body)) % 2:
        return body
    return {key: _SENSIBLE.get(key, value) for key, value in body.items()}
