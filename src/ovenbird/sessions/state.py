"""All that makes up a session."""

from dataclasses import dataclass

from ovenbird.chat.conversation import Conversation
from ovenbird.runner.forward import LoraHandle
from ovenbird.runtime.sequence import Sequence
from ovenbird.settings import Settings


@dataclass(frozen=True)
class State:
    settings: Settings
    conversation: Conversation
    sequence: Sequence
    lora: LoraHandle
