"""Handing a grammar to llguidance's native code, with the limits and the stack that a large one needs."""

import sys
import threading
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

_SHALLOW_CHARACTERS = 4096  # a grammar this short compiles on any stack
_STACK_SIZE_LOCK = threading.Lock()  # the size for new threads is one setting for the whole process


def new_matcher(tokenizer: "LLTokenizer", grammar: str) -> "LLMatcher":
    from llguidance import LLMatcher, LLParserLimits

    # The defaults stop a reply midway at some 500 optional properties, or in a grammar that works on characters.
    limits = LLParserLimits(
        max_items_in_row=50_000,
        step_max_items=20_000_000,
        initial_lexer_fuel=20_000_000,
        step_lexer_fuel=10_000_000,
        verbose_errors=False,
    )
    if len(grammar) < _SHALLOW_CHARACTERS:
        return LLMatcher(tokenizer, grammar, log_level=0, limits=limits)

    # llguidance recurses once for each rule in a chain, and an overflow of the stack would end the process.
    made: list[LLMatcher] = []
    thread = threading.Thread(target=lambda: made.append(LLMatcher(tokenizer, grammar, log_level=0, limits=limits)))
    stack_mebibytes = min(8 + len(grammar) // 1024, 255 if sys.platform == "win32" else 1032)  # Windows allows no more
    with _STACK_SIZE_LOCK:
        usual = threading.stack_size(stack_mebibytes << 20)
        try:
            thread.start()
        finally:
            threading.stack_size(usual)
    thread.join()
    return made[0]
