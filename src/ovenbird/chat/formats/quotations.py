"""What counts as quoted in an answer: Markdown's code fences and code spans. A tool call in one is only text.

Whether a place is quoted depends on the text before it alone, because the grammar must know it as the model writes. So
a span that is never closed ends with its line, and such a fence with the answer. The patterns here are each for one
line, in syntax that Python and llguidance share: the reader and the grammar are both made of them.
"""

import re
from typing import NamedTuple

# The start of a line, in which every code span has been closed.
UNQUOTED = r"(?:[^`\n]|`[^`\n]+`|``[^`\n](?:`?[^`\n])*``|```[^`\n](?:`{0,2}[^`\n])*```)*"

# A line that opens no fence. It is spelled out, as llguidance takes long over the complement of a pattern.
PLAIN_LINE = "|".join(
    [
        r"[^`~\n]*",
        r"[^`\n]*`{1,2}(?:[^`\n][^\n]*)?",  # too few
        r"[^`\n]*`+[^`\n]+`[^\n]*",  # a span
        r"[^`\n]*`+[ \t\r]+[^` \t\r\n]+[ \t\r]+[^` \t\r\n][^`\n]*",  # "Type ``` and go on"
        r"[^`~\n]*~{1,2}(?:[^`~\n][^`\n]*)?",
        r"[^`~\n]*~+[^`~\n]+~[^`\n]*",
        r"[^`~\n]*[^`~> \t\n][ \t]*~[^`\n]*",  # "Bye~~~"
    ]
)

_LONGEST = 5  # longer fences are taken as this long
_BLANKS = r"[ \t\r]*"


class Fence(NamedTuple):
    """The patterns for one kind of code block: its first line, its last, and any line that is not its last."""

    opener: str
    closer: str
    inside: str


def _fence(mark: str, length: int) -> Fence:
    """Models open a fence of backticks after other words, and close one right after the code."""
    run = f"{mark}{{{length},}}" if length == _LONGEST else mark * length
    if mark == "`":
        opener = rf"[^`\n]*{run}(?:[^` \t\r\n][^`\n]*|{_BLANKS}[^` \t\r\n]*{_BLANKS})"
    else:
        opener = rf"(?:[^`~\n]*>)?[ \t]*{run}[^`~\n]*"
    too_few = rf"(?:[^\n]*[^{mark}\n])?{mark}{{1,{length - 1}}}"
    return Fence(opener, rf"[^\n]*{mark * length}{_BLANKS}", rf"(?:{too_few}|[^\n]*[^{mark} \t\r\n])?{_BLANKS}")


FENCES = tuple(_fence(mark, length) for mark in "`~" for length in range(3, _LONGEST + 1))


class QuotationTracker:
    """A reader of an answer's text, which knows whether it has stopped inside a quotation."""

    def __init__(self) -> None:
        self._line: list[str] = []
        self._fence: Fence | None = None

    @property
    def is_quoting(self) -> bool:
        return not re.fullmatch(self._fence.closer if self._fence else UNQUOTED, "".join(self._line))

    def write(self, text: str) -> None:
        *finished, unfinished = text.split("\n")
        for end in finished:
            self._end_line("".join(self._line) + end)
            self._line.clear()
        self._line.append(unfinished)

    def _end_line(self, line: str) -> None:
        if self._fence is None:
            self._fence = next((fence for fence in FENCES if re.fullmatch(fence.opener, line)), None)
        elif re.fullmatch(self._fence.closer, line):
            self._fence = None
