"""The rule for a conversation that has outgrown the context: which of its messages stay.

    system  task  call result  answer | question  call result | call result | call result
    ------------                        --------                -------------------------
    pinned                              of this turn            all that follows the cut

After a cut, all that follows the pinned messages must be computed again, so the cut should move seldom. But a server's
requests each bring the whole history, and nothing remembers where the last one was cut. So the history is divided,
from its start, into blocks of half the room, and the first block that lets the rest fit is where the cut falls. New
messages do not move the earlier blocks: the cut stays until the context is full again, and then jumps by a block.
Each token is thus computed about twice at most.

Blocks are measured by estimates, which need no rendering. Whether a cut fits is decided by the real count.
"""

from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

from ovenbird.chat.messages import Message

REPLY_SHARE = 4  # a quarter of the room is kept for the reply, unless max_tokens asks for less


class Cut(NamedTuple):
    """A division of a list of messages. The first `pinned` stay, and so do all from `start`.

    Of those between, only `carried` stay: the newest system message, and the question that is being answered.
    """

    pinned: int
    carried: tuple[int, ...]
    start: int

    def kept(self, count: int) -> list[int]:
        return [*range(self.pinned), *self.carried, *range(self.start, count)]

    def applied(self) -> "Cut":
        """The same cut, in the list of the messages that it keeps."""
        start = self.pinned + len(self.carried)
        return Cut(self.pinned, tuple(range(self.pinned, start)), start)


class History:
    """A conversation's messages with their estimated `sizes` in tokens, to be fitted into `room` tokens.

    `earlier` is the cut that these messages have already been through, if there was one.
    """

    def __init__(
        self, messages: Sequence[Message], sizes: Sequence[int], room: int, has_tools: bool, earlier: Cut | None
    ) -> None:
        self._messages = messages
        self._before = list(accumulate(sizes, initial=0))
        self._room = room
        self._has_tools = has_tools or any(message.tool_calls for message in messages)
        self._earlier = earlier

    def cut(self, spare: Callable[[Cut], int], max_tokens: int | None) -> Cut:
        """The first cut that leaves room for a reply, or else the last. `spare` counts the tokens that one leaves."""
        system = self._leading("system")
        pinned = self._pinned(system)
        cut = self._first_to_fit(pinned, spare, max_tokens)
        if pinned > system and spare(cut) < 0:  # the newest question matters more than the first
            return self._first_to_fit(system, spare, max_tokens)
        return cut

    def size(self, cut: Cut) -> int:
        """An estimate of the tokens in the messages that stay."""
        return self._fixed_size(cut) + self._size(cut.start, len(self._messages))

    def _pinned(self, system: int) -> int:
        """The system prompt, and an agent's task. A chat's first question is only its oldest."""
        opening = self._leading("system", "user")
        if self._earlier:
            return min(opening, self._earlier.pinned)
        leaves_room = self._size(system, opening) <= (self._room - self._size(0, system)) // 2
        return opening if self._has_tools and leaves_room else system

    def _first_to_fit(self, pinned: int, spare: Callable[[Cut], int], max_tokens: int | None) -> Cut:
        cuts = self._block_starts(pinned)

        def reserve(cut: Cut) -> int:
            share = max(0, self._room - self._fixed_size(cut)) // REPLY_SHARE
            return share if max_tokens is None else min(share, max_tokens)

        def fits(index: int) -> bool:
            return spare(cuts[index]) >= reserve(cuts[index])

        last = len(cuts) - 1
        index = next((index for index, cut in enumerate(cuts) if self.size(cut) + reserve(cut) <= self._room), last)
        while index < last and not fits(index):
            index += 1
        while index > 0 and fits(index - 1):
            index -= 1
        return cuts[index]

    def _block_starts(self, pinned: int) -> list[Cut]:
        """The cut that keeps everything, one at the start of each block, and the one that keeps least."""
        cuts = self._possible_cuts(pinned)
        if self._earlier:  # the blocks stay where they were
            cuts = [cut for cut in cuts if cut.start >= self._earlier.start] or cuts
        if not cuts:
            return [Cut(pinned, (), pinned)]
        starts = [cuts[0]]
        for cut, following in pairwise(cuts[1:]):
            block = starts[-1]
            if self._size(block.start, following.start) > (self._room - self._fixed_size(block)) // 2:
                starts.append(cut)
        whole = Cut(pinned, tuple(range(pinned, cuts[0].start)), cuts[0].start)
        return list(dict.fromkeys([whole, *starts, cuts[-1]]))

    def _possible_cuts(self, pinned: int) -> list[Cut]:
        """One after each question, and one before each call that follows a result."""
        messages = self._messages
        unanswered = self._between_calls_and_results()
        cuts = []
        newest: dict[str, int] = {}
        previous_role = ""
        for index, message in enumerate([*messages, None]):
            if message is None or message.role != "system":
                calls_again = previous_role == "tool" and message is not None and bool(message.tool_calls)
                if (previous_role == "user" or calls_again) and index >= pinned and index not in unanswered:
                    carried = sorted(newest[role] for role in ("system", "user") if newest.get(role, -1) >= pinned)
                    cuts.append(Cut(pinned, tuple(carried), index))
                previous_role = message.role if message else ""
            if message:
                newest[message.role] = index
        return cuts

    def _between_calls_and_results(self) -> set[int]:
        """The places where a cut would keep a result without its call."""
        callers: dict[str, int] = {}
        last_caller = None
        last_results: dict[int, int] = {}
        for index, message in enumerate(self._messages):
            for call in message.tool_calls:
                callers[call.id] = last_caller = index
            if message.role == "tool" and last_caller is not None:
                last_results[callers.get(message.tool_call_id, last_caller)] = index
        places = set()
        reach = -1
        for index in range(len(self._messages)):
            if index <= reach:
                places.add(index)
            reach = max(reach, last_results.get(index, -1))
        return places

    def _leading(self, *roles: str) -> int:
        others = (index for index, message in enumerate(self._messages) if message.role not in roles)
        return next(others, len(self._messages))

    def _fixed_size(self, cut: Cut) -> int:
        return self._size(0, cut.pinned) + sum(self._size(index, index + 1) for index in cut.carried)

    def _size(self, start: int, stop: int) -> int:
        return self._before[stop] - self._before[start]
