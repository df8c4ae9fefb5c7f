"""The tokens to calibrate with: parts of a user's text, or text that the model writes itself."""

import numpy as np

from ovenbird.base.errors import InputError

SEQUENCE_TOKENS = 512
TEXT_TOKENS = 32768
OWN_TOKENS = 8192
LEAST_TOKENS = 32
_PASSAGE_CHARACTERS = 8 * SEQUENCE_TOKENS

# A model that starts from nothing keeps to a few subjects. These lead it to what models are used for. The order puts
# unlike ones side by side, as a short calibration takes only the first few.
OPENINGS = (
    "The town was founded in",
    "How to install and configure",
    "Chapter One\n\nIt was",
    "In this paper, we",
    "import os\nimport sys\n\n",
    "Officials said on Tuesday that",
    "Problem: A train travels",
    "Some people argue that",
    "Cells are the basic",
    "Die Geschichte der Stadt",
    "Dear colleagues,\n\n",
    '{\n  "name":',
    "She was born in 19",
    "中国的历史",
    "Ingredients:\n- 2 cups",
    "El gobierno anunció que",
)
QUESTIONS = (
    "Explain how vaccines work, and what their limits are.",
    "Write a Python function that merges two sorted lists, and explain it.",
    "Tell me a story about a lighthouse keeper.",
    "A shop sells pens at 3 for $2. What do 27 pens cost? Reason step by step.",
)


def thinned(text: str, tokens: int) -> str:
    """Of a text far longer than so many tokens, passages from all over it: the rest need not be encoded."""
    count = 2 * -(-tokens // SEQUENCE_TOKENS)
    if len(text) <= count * _PASSAGE_CHARACTERS:
        return text
    starts = np.linspace(0, len(text) - _PASSAGE_CHARACTERS, count).astype(int)
    return "\n\n".join(text[start : start + _PASSAGE_CHARACTERS] for start in starts)


def sequences_of(tokens: list[int], bos: list[int], length: int, most: int) -> np.ndarray:
    """Rows of `length` tokens that each begin with `bos`. Of a text longer than `most`, they are spread all over it."""
    if len(tokens) < LEAST_TOKENS:
        raise InputError(f"the calibration text has {len(tokens)} tokens; use a few thousand", field="calibration")
    length = min(length, len(bos) + len(tokens))
    taken = length - len(bos)
    whole = len(tokens) // taken
    starts = np.linspace(0, whole - 1, min(whole, max(1, most // length))).astype(int) * taken
    return np.array([bos + tokens[start : start + taken] for start in starts], np.int32)
