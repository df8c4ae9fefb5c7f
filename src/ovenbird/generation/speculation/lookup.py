"""Drafts from the text itself."""

import sys

_MIN_MATCH = 3
_MAX_MATCH = 12


class LookupDrafter:
    """Prompt lookup: the last few tokens may go on as they did last time. The more match, the longer the draft."""

    patience = 0

    def __init__(self) -> None:
        self._text = ""  # one character for each token, so that `str.rfind` does the search

    def draft(self, tokens: list[int], count: int) -> list[int]:
        self._text += "".join(chr(token % sys.maxunicode) for token in tokens[len(self._text) :])
        text = self._text
        matched = 0
        end = len(tokens) - 1
        for length in range(_MIN_MATCH, min(_MAX_MATCH, end) + 1):
            if (found := text.rfind(text[-length:], 0, end)) < 0:
                break
            matched = length
            end = found + length
        if not matched:
            return []
        period = tokens[end : end + count]  # a short one means that the text is repeating itself
        return (period * count)[: min(count, matched - _MIN_MATCH + 1)]

    def close(self) -> None:
        pass
