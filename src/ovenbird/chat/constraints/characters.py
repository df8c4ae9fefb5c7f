"""Sets of characters, as sorted ranges of code points, and how a regular expression writes them."""

from collections.abc import Iterable

Characters = tuple[tuple[int, int], ...]

MAX_CODE_POINT = 0x10FFFF
EVERY: Characters = ((0, 0xD7FF), (0xE000, MAX_CODE_POINT))  # UTF-8 has no surrogates


def union(ranges: Iterable[tuple[int, int]]) -> Characters:
    merged: list[tuple[int, int]] = []
    for low, high in sorted(ranges):
        if merged and low <= merged[-1][1] + 1:
            merged[-1] = (merged[-1][0], max(high, merged[-1][1]))
        elif low <= high:
            merged.append((low, high))
    return tuple(merged)


def of(text: Iterable[str]) -> Characters:
    return union((ord(character), ord(character)) for character in text)


def common(first: Characters, second: Characters) -> Characters:
    return union((max(a, c), min(b, d)) for a, b in first for c, d in second if a <= d and c <= b)


def others(characters: Characters) -> Characters:
    starts = [0, *(high + 1 for _, high in characters)]
    ends = [*(low - 1 for low, _ in characters), MAX_CODE_POINT]
    return common(union(zip(starts, ends, strict=True)), EVERY)


def as_regex(characters: Characters) -> str:
    if not characters:
        return r"[^\s\S]"
    return "[" + "".join(_one(low) if low == high else f"{_one(low)}-{_one(high)}" for low, high in characters) + "]"


def _one(code: int) -> str:
    return chr(code) if code < 128 and chr(code).isalnum() else f"\\x{{{code:x}}}"
