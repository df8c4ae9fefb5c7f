"""Ending a stream of text just before a stop string."""

from collections.abc import Iterable


class StopFilter:
    """A filter that ends a stream of text at a stop string, and holds back what may be the start of one.

    The stop that is complete first wins, however the text is split. `earlier` is text that has been delivered already;
    a stop may begin in it.
    """

    def __init__(self, stops: Iterable[str], earlier: str = "") -> None:
        self.found: str | None = None
        self._matchers = [_Matcher(stop) for stop in stops]
        for matcher in self._matchers:
            matcher.advance(earlier[max(0, len(earlier) - len(matcher.stop) + 1) :])
        self._source = ""
        self._held = 0  # the held text is the first `_held` characters of the stop `_source`
        self._hold_longest()
        self._delivered = self._held

    @property
    def stopped(self) -> bool:
        return self.found is not None

    def push(self, text: str) -> str:
        if self.found:
            return ""
        if not self._matchers:
            return text
        source = self._source
        held = self._held
        found = [
            (end, -len(matcher.stop), matcher.stop) for matcher in self._matchers if (end := matcher.advance(text))
        ]
        if found:
            end, back, self.found = min(found)
            self._held = 0
            count = held + end + back
        else:
            self._hold_longest()
            count = held + len(text) - self._held
        return self._release(source[: min(count, held)] + text[: max(0, count - held)])

    def finish(self) -> str:
        """The half match at the end of the text."""
        held = self._held
        self._held = 0
        return self._release(self._source[:held])

    def _hold_longest(self) -> None:
        self._held = 0
        for matcher in self._matchers:
            if matcher.matched > self._held:
                self._source = matcher.stop
                self._held = matcher.matched

    def _release(self, text: str) -> str:
        skipped = min(self._delivered, len(text))
        self._delivered -= skipped
        return text[skipped:]


class _Matcher:
    """Knuth, Morris and Pratt's search, with a table that grows only as far as the text has ever matched."""

    def __init__(self, stop: str) -> None:
        self.stop = stop
        self.matched = 0
        self._borders = [0, 0]  # for each length of prefix, that of the longest shorter prefix which also ends it

    def advance(self, text: str) -> int:
        """The offset in `text` at which the stop ends, or 0 if it does not."""
        if not self.matched and self.stop[0] not in text:
            return 0
        for end, character in enumerate(text, 1):
            self.matched = self._step(self.matched, character)
            if self.matched == len(self.stop):
                return end
            if self.matched == len(self._borders):
                self._borders.append(self._step(self._borders[-1], character))
        return 0

    def _step(self, matched: int, character: str) -> int:
        while matched and self.stop[matched] != character:
            matched = self._borders[matched]
        return matched + (self.stop[matched] == character)
