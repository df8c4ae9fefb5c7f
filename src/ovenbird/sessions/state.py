"""All that makes up a session."""

import hashlib
from dataclasses import dataclass

from ovenbird.chat.conversation import Conversation
from ovenbird.runner.forward import LoraHandle
from ovenbird.runtime.sequence import Namespace, Sequence
from ovenbird.settings import Settings


@dataclass(frozen=True)
class State:
    """A session's settings, conversation, cache and adapter."""

    settings: Settings
    conversation: Conversation
    sequence: Sequence
    lora: LoraHandle


def namespace_of(settings: Settings, lora: LoraHandle) -> Namespace:
    salt = settings.cache_salt
    hashed = "" if salt is None else hashlib.sha256(salt.encode(errors="surrogatepass")).hexdigest()
    return Namespace(lora.digest, settings.lora_scale if lora.digest else 0.0, hashed)
