"""Every expected failure. A message names the file or option, the cause, and what to do."""

from collections.abc import Iterator
from contextlib import contextmanager


class OvenbirdError(Exception):
    """The base of every expected failure. `field` names the option, setting or argument at fault, if one is."""

    def __init__(self, *args: object, field: str | None = None) -> None:
        super().__init__(*args)
        self.field = field


class ModelError(OvenbirdError):
    """A model or adapter is missing, damaged or of an unsupported kind."""


class ModelChangedError(ModelError):
    """A file of an open model was written to, or can no longer be read. Opening the model again is the cure."""


class OptionError(OvenbirdError, ValueError):
    """An option or setting has a value that cannot be honoured."""


class InputError(OvenbirdError, ValueError):
    """A prompt, message, token id, array or recording cannot be used."""


class TemplateError(OvenbirdError):
    """The chat template is missing or broken, or it rejects the conversation."""


class ContextOverflowError(OvenbirdError):
    """The input does not fit in the context. It has `tokens`, if they were counted, and `context_length` would fit."""

    def __init__(
        self, *args: object, field: str | None = None, tokens: int | None = None, context_length: int | None = None
    ) -> None:
        super().__init__(*args, field=field)
        self.tokens = tokens
        self.context_length = context_length


class StateError(OvenbirdError):
    """A session cannot be saved, loaded or used in its present state."""


class BusyError(StateError):
    """The session is already generating for another caller."""


class DeviceError(OvenbirdError):
    """The device is absent or cannot run the model."""


class GraphError(OvenbirdError, ValueError):
    """The inputs of a graph operation do not fit together."""


@contextmanager
def needing_extra(extra: str, subject: object, kind: type[OvenbirdError]) -> Iterator[None]:
    """For an optional dependency: an import that fails in the block becomes an error of this `kind`."""
    try:
        yield
    except ImportError as error:
        advice = f'run `pip install ".[{extra}]"` in a clone of Ovenbird'
        raise kind(f"{subject} needs the {extra} extra ({error}); {advice}") from error
