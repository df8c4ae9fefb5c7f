"""The tokens that are found by their spelling, before the text around them is encoded."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from enum import IntEnum


class TokenType(IntEnum):
    """What a token is, under its number in a GGUF file."""

    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


# Files often name only one end token, or give one the wrong type, so these are known by their spelling.
ENDINGS = (
    *("<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|ifm|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|eot|>"),
    *("<|end|>", "<end_of_turn>", "<end_of_utterance>", "<turn|>", "<|tool_response>"),
    *("<|eom|>", "<|observation|>", "<|END_OF_TURN_TOKEN|>", "[|endofturn|]"),
    *("[e~[", "<\uff5cend\u2581of\u2581sentence\uff5c>", "<|return|>", "<|call|>", "<|calls|>", "<|flush|>"),
    *("<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<|file_sep|>", "<|fim_repo|>", "<|repo_name|>", "<fim-repo>"),
)
# Ordinary text has these too. They count only as control tokens, or if the chat template writes them.
WORDLIKE_ENDINGS = ("</s>", "<eos>", "<EOT>", "_<EOT>", "[EOT]", "[EOS]", "<PAD>", "[PAD]", "<REPO>", "<reponame>")
# With the first in the vocabulary, the second is no ending: for every Gemma, </s> is an HTML tag.
FALSE_ENDINGS = (
    *(("<start_of_turn>", "</s>"), ("<|tool_response>", "</s>")),
    *(("<|call|>", "<|end|>"), ("<|calls|>", "<|end|>")),
)


def _infill_spellings(part: str, short: str, deepseek: str) -> tuple[str, ...]:
    forms = ("<|fim_{}|>", "<fim-{}>", "<fim_{}>", "<|code_{}|>", "<|{}|>", "<|plamo:fim_{}|>")
    return (*(form.format(part) for form in forms), f"<\uff5cfim\u2581{deepseek}\uff5c>", short, f"\u2581{short}")


INFILL_SPELLINGS = {
    "prefix": _infill_spellings("prefix", "<PRE>", "begin"),
    "suffix": _infill_spellings("suffix", "<SUF>", "hole"),
    "middle": _infill_spellings("middle", "<MID>", "end"),
    "repository": ("<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"),
    "file": ("<|file_sep|>", "<|plamo:file_separator|>"),
}
INFILL_MARKERS = (*INFILL_SPELLINGS["prefix"], *INFILL_SPELLINGS["suffix"], *INFILL_SPELLINGS["middle"])

_LOOKS_LIKE_CONTROL = re.compile(
    r"<[|\uff5c].*[|\uff5c]>|<unused.*>|<(pad|mask|2mass|(start|end)_of_(turn|image))>|\[@BOS@\]", re.DOTALL
)


def looks_like_control(spelling: str) -> bool:
    """Some checkpoints do not mark their control tokens as special."""
    return _LOOKS_LIKE_CONTROL.fullmatch(spelling) is not None


class TokenFinder:
    """A search for the leftmost, longest spellings of tokens in a text.

    One pattern for Gemma's thousands of them would be slow to compile.
    """

    def __init__(self, ids: Mapping[str, int]) -> None:
        self._ids = ids
        lengths = defaultdict(set)
        for spelling in filter(None, ids):
            lengths[spelling[0]].add(len(spelling))
        self._lengths = {first: sorted(found, reverse=True) for first, found in lengths.items()}
        self._openings = {spelling[:2] for spelling in ids}
        self._first = re.compile(f"[{re.escape(''.join(lengths))}]" if lengths else "(?!)")

    def find(self, text: str, accept: Callable[[int, int], bool]) -> Iterator[tuple[int, int, int]]:
        """The start, end and id of each occurrence that `accept(id, start)` approves."""
        end = 0
        for match in self._first.finditer(text):
            start = match.start()
            if start < end or not (text[start : start + 2] in self._openings or match[0] in self._openings):
                continue
            for length in self._lengths[match[0]]:
                token = self._ids.get(text[start : start + length]) if start + length <= len(text) else None
                if token is not None and accept(token, start):
                    end = start + length
                    yield start, end, token
                    break
