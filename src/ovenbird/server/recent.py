"""The latest responses, kept in bounded memory so that a request can refer to them."""

from collections import OrderedDict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ovenbird.server import limits


@dataclass(frozen=True)
class Kept:
    """An item of a conversation, and about the bytes that it takes."""

    item: Any
    size: int


@dataclass(frozen=True)
class Response:
    """A response with all that led to it. `output` has its own items by their ids."""

    salt: str
    conversation: Sequence[Kept]
    output: Mapping[str, Kept]

    @property
    def size(self) -> int:
        return sum(kept.size for kept in self.conversation)


class RecentResponses:
    """The least recently used go first. Only a client with the same salt finds one. It is for the event loop alone."""

    def __init__(self) -> None:
        self._responses: OrderedDict[str, Response] = OrderedDict()
        self._response_of: dict[str, str] = {}  # each output item's
        self._size = 0

    def add(self, response_id: str, response: Response) -> None:
        if response.size > limits.KEPT_RESPONSE_BYTES:
            return
        self._responses[response_id] = response
        self._response_of.update(dict.fromkeys(response.output, response_id))
        self._size += response.size
        while self._size > limits.KEPT_RESPONSE_BYTES or len(self._responses) > limits.KEPT_RESPONSES:
            _, oldest = self._responses.popitem(last=False)
            self._size -= oldest.size
            for item_id in oldest.output:
                del self._response_of[item_id]

    def response(self, response_id: str, salt: str) -> Response | None:
        response = self._responses.get(response_id)
        if response is None or response.salt != salt:
            return None
        self._responses.move_to_end(response_id)
        return response

    def item(self, item_id: str, salt: str) -> Kept | None:
        response = self.response(self._response_of.get(item_id, ""), salt)
        return response.output[item_id] if response else None
