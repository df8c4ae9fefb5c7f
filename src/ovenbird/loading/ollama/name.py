"""A model's name as Ollama spells it: `[host/][namespace/]model[:tag]`."""

import re
from pathlib import PurePath
from typing import NamedTuple

PREFIX = "ollama:"
HOST = "registry.ollama.ai"

_NAMESPACE = "library"
_PART = r"\w[\w.-]{0,99}"
_NAME = re.compile(
    rf"(?:(?:(?:(?P<scheme>https?)://)?(?P<host>{_PART}(?::\d{{1,5}})?)/)?(?P<namespace>{_PART})/)?"
    rf"(?P<model>{_PART})(?::(?P<tag>{_PART}))?",
    re.ASCII,
)


class Name(NamedTuple):
    """A name with every part filled in. `scheme` is empty unless one was typed."""

    host: str
    namespace: str
    model: str
    tag: str
    scheme: str = ""

    @classmethod
    def parse(cls, text: str) -> "Name | None":
        if not (parts := _NAME.fullmatch(text)):
            return None
        host = (parts["host"] or HOST).lower()
        host = HOST if host == "ollama.com" else host
        return cls(
            host, parts["namespace"] or _NAMESPACE, parts["model"], parts["tag"] or "latest", parts["scheme"] or ""
        )

    @classmethod
    def of_manifest(cls, path: PurePath) -> "Name | None":
        """The name that a file in a store stands for, if it is not some stray file."""
        host, namespace, model, tag = path.parts[-4:]
        return cls.parse(f"{re.sub('%3[aA]', ':', host)}/{namespace}/{model}:{tag}")

    @property
    def place(self) -> PurePath:
        """Where its manifest lies in a store. Windows allows no colon there."""
        return PurePath(self.host.replace(":", "%3A"), self.namespace, self.model, self.tag)

    @property
    def has_address(self) -> bool:
        """Whether its host is like a machine's name. If not, it is more likely the first folder of a path."""
        return "." in self.host or ":" in self.host or self.host == "localhost"

    @property
    def key(self) -> str:
        """Equal for all spellings of one name."""
        return str(self).lower()

    def __str__(self) -> str:
        """As `ollama list` shows it."""
        if self.host != HOST:
            return f"{self.host}/{self.namespace}/{self.model}:{self.tag}"
        if self.namespace.lower() != _NAMESPACE:
            return f"{self.namespace}/{self.model}:{self.tag}"
        return f"{self.model}:{self.tag}"


def plain(name: str) -> str:
    """As in Ollama, case does not matter, and `:latest` may be added or left out."""
    return name.lower().removesuffix(":latest")
