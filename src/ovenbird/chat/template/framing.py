"""Telling the control tokens that frame a chat from the model's own, such as Granite Docling's `<fcel>`.

Framing gives a prompt its structure, so it is left out of a reply's text, and only a template may write it. A model's
own tokens are part of what it says: they stay in the text, and are tokens again in an assistant's message.
"""

import re

from ovenbird.chat.formats.reply_format import MARKUP
from ovenbird.vocabulary.special_tokens import INFILL_MARKERS
from ovenbird.vocabulary.vocabulary import Vocabulary

MEDIA_TAG = re.compile(r"<[|\w]*(image|audio|vision_|img_|global-img|row_\d)[|\w]*>|\[IMG\w*\]")

# A template may put these together from a message's role, and a model without one may still know them.
_ROLE_TAG = re.compile(r"<\|(system|developer|user|assistant|tool|observation|ipython|im_start)\|>")
_PADDING = re.compile(r"<\|?pad\|?>|<unk>|<s>|<bos>")
_NAMED = ("bos", "eos", "unknown", "padding", "seperator", "mask", "fim_pre", "fim_suf", "fim_mid")


def own_tokens(vocabulary: Vocabulary, template_text: str) -> frozenset[int]:
    """The control tokens that are no framing. `template_text` is the template's source, and what it has rendered."""
    framing = {token for _, _, token in vocabulary.find_special(template_text)} | vocabulary.end_ids
    known = {*map(vocabulary.named_id, _NAMED), *map(vocabulary.find, (*MARKUP, *INFILL_MARKERS))}
    others = vocabulary.control_ids.difference(framing, known)
    return frozenset(token for token in others if not _is_spelled_as_framing(vocabulary.spellings[token]))


def _is_spelled_as_framing(spelling: str) -> bool:
    return any(pattern.fullmatch(spelling) for pattern in (MEDIA_TAG, _ROLE_TAG, _PADDING))
