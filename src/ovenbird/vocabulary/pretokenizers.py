"""How each family of BPE vocabularies cuts text into words, by the name in `tokenizer.ggml.pre`.

To add one, add a row to `FAMILIES`. A checkpoint has no such name, and gets the row that cuts a test text as it does,
or else keeps its own rules (`own_pretokenizer.py`).
Characters that only recent versions of Unicode assign may be cut otherwise than by llama.cpp.
"""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

_PIECE = 1 << 14


@dataclass(frozen=True)
class PreTokenizer:
    """The rules that cut text into words before BPE.

    Each pattern in turn cuts the pieces so far into its matches and the text between them.
    """

    patterns: tuple[str, ...]
    whole_words: bool = False  # a word that is a token is taken as it is, whatever the merges say
    add_bos: bool = False  # for files that do not say
    byte_level: bool = True  # otherwise tokens are spelled in characters, with U+2581 for a space
    whole_newlines: bool = False  # like `whole_words`, for runs of newlines
    prepare: Callable[[str], str] = str
    seam: str = "(?<=[a-z])(?= [a-z])"  # where the text can be cut first without changing its words

    def split(self, text: str) -> Iterator[str]:
        """A long text goes piece by piece, as the library takes a hundred bytes for each, and holds the GIL."""
        text = self.prepare(text)
        start = 0
        seam = re.compile(self.seam)
        while start < len(text):
            end = found.start() if (found := seam.search(text, start + _PIECE)) else len(text)
            yield from self._words(text[start:end])
            start = end

    def _words(self, text: str) -> Iterator[str]:
        return (word for word, _ in self._splitter.pre_tokenize_str(text))

    @cached_property
    def _splitter(self) -> Any:
        from tokenizers import Regex, pre_tokenizers

        return pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in self.patterns])


def _cut(*patterns: str, **traits: Any) -> PreTokenizer:
    return PreTokenizer(patterns, **traits)


_CONTRACTION = r"'(?:[sStTmMdD]|[rRvV][eE]|[lL][lL])"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SYMBOLS = r" ?[^\s\p{L}\p{N}]+"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_DIGIT = r"\p{N}"
_THREE_DIGITS = r"\p{N}{1,3}"
_DIGITS = r"\p{N}+"
_GPT2 = rf"'(?:[stmd]|[rv]e|ll)| ?\p{{L}}+| ?\p{{N}}+|{_SYMBOLS}|\s+(?!\S)"
_BLOOM = r" ?[^(\s|.,!?\x{2026}\x{3002}\x{ff0c}\x{3001}\x{964}\x{6d4}\x{60c})]+"
_HAN_AND_KANA = r"[\x{4e00}-\x{9fa5}\x{3040}-\x{30ff}]+"

# As in llama.cpp, only ASCII letters have a case here: any other letter counts as both.
_UPPER = r"[\p{L}\p{M}&&[^a-z]]"
_LOWER = r"[\p{L}\p{M}&&[^A-Z]]"
_CASED_WORD = f"(?:{_UPPER}*{_LOWER}+|{_UPPER}+{_LOWER}*)"

_DEEPSEEK_SCRIPTS = r"[\x{800}-\x{9fa5}\x{ac00}-\x{d7ff}&&\S]+"
_DEEPSEEK_LETTERS = (  # the cased letters, less some late additions to Unicode
    r"[\p{Lu}\p{Ll}\p{Lt}\x{295}&&[^\x{560}-\x{588}\x{10c7}-\x{10ff}\x{1c80}-\x{1c8a}\x{2d00}-\x{2d2d}"
    r"\x{a790}-\x{ab6f}\x{10570}-\x{105bc}\x{10d50}-\x{10d85}\x{16e40}-\x{1dfff}]]"
)
_DEEPSEEK_SYMBOLS = r"[!-/:-~\x{ff01}-\x{ff0f}\x{ff1a}-\x{ff5e}\x{2018}-\x{201f}\x{3001}\x{3002}]"
_DEEPSEEK3_WORDS = r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|" + _SPACES


def _words(
    *,
    contraction: str = _CONTRACTION + "|",
    word: str = r"\p{L}+",
    number: str = _DIGIT,
    symbols: str = _SYMBOLS + r"[\r\n]*",
    spaces: str = _SPACES,
) -> str:
    """The scheme of GPT-4, which most later families vary in one place or two."""
    return f"{contraction}{_LEAD}{word}|{number}|{symbols}|{spaces}"


def _cased_words(number: str, ending: str = "") -> str:
    return _words(contraction="", word=_CASED_WORD + ending, number=number, symbols=_SYMBOLS + r"[\r\n/]*")


def _drop_joiners(text: str) -> str:
    return text.replace("[\u200c", "[").replace("<\u200c", "<")


_GPT4 = _cut(_words(number=_THREE_DIGITS))
_GPT4O = _cut(_cased_words(_THREE_DIGITS, f"(?:{_CONTRACTION})?"))
_TEKKEN = _cut(_cased_words(_DIGIT), whole_words=True, add_bos=True)
_LINES = _cut(r"\n+", byte_level=False, seam=r"(?<=\n)(?!\n)")
_HALVING_SPACES = "".join(rf"\s{{{1 << power}}}(?!\S)|" for power in range(9, 1, -1)) + r"\s{1,2}(?!\S)|\s"

# Conversion writes the first name of a row.
FAMILIES: dict[str, PreTokenizer] = {
    "gpt-2 phi-2 mpt olmo jais trillion granite-docling gigachat a.x-4.0 mellum exaone4 modern-bert roberta-bpe "
    "jina-es jina-de jina-v1-en jina-v2-es jina-v2-de jina-v2-code": _cut(_GPT2),
    "smollm starcoder refact command-r codeshell exaone minerva-7b mellum2": _cut(_DIGIT, _GPT2),
    "llama-bpe llama3 llama-v3 falcon3 falcon-h1 midm-2.0 lfm2 jina-v5-nano": replace(
        _GPT4, whole_words=True, add_bos=True
    ),
    "dbrx smaug-bpe chatglm-bpe": _GPT4,
    "glm4 glm5": replace(_GPT4, whole_words=True),
    "qwen2 deepseek-r1-qwen kormo f2llmv2 domyn-edge megrez stablelm2 hunyuan solar-open grok-2": _cut(_words()),
    "qwen35": _cut(_words(word=r"[\p{L}\p{M}]+", symbols=r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*")),
    "ufakzeka": _cut(_words(contraction="")),
    "seed-coder": _cut(_words(symbols=_SYMBOLS)),
    "bailingmoe bailingmoe2 llada-moe": _cut(_words(spaces=r"\s*[\r\n]|\s+(?!\S)|\s+")),
    "jais-2": _cut(_words(number=_THREE_DIGITS, spaces=r"\s*[\r\n]+|" + _HALVING_SPACES)),
    "minicpm5": _cut(_THREE_DIGITS, _words(number=_DIGITS), whole_words=True),
    "k2-horizon": _cut(_words(word=r"[\p{L}\p{M}\x{200c}\x{200d}]+", number=_THREE_DIGITS)),
    "tekken pixtral": _TEKKEN,
    "tekken-num3": replace(_TEKKEN, patterns=(_cased_words(r"\p{N}{1,3}(?=(?:\p{N}{3})*(?!\p{N}))|\p{N}{1,2}"),)),
    "nemotron-3.5-embed": replace(_TEKKEN, prepare=_drop_joiners),
    "gpt-4o llama4 kanana2 talkie minimax-m2": _GPT4O,
    "granite-embed-multi-97m inkling2": replace(_GPT4O, whole_words=True),
    "bloom poro-chat gpt3-finnish": _cut(_BLOOM),
    "viking": _cut(_BLOOM, _DIGIT),
    "falcon": _cut(r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}"),
    "default": _cut(r"[\p{P}$+<=>^~|]+", _GPT2, _DIGITS, "[0-9]{3}"),
    "deepseek-coder": _cut(r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _DEEPSEEK_SCRIPTS, _DIGIT),
    "deepseek-llm": _cut(
        r"[\r\n]", rf"\s?{_DEEPSEEK_LETTERS}+", rf"\s?{_DEEPSEEK_SYMBOLS}+", r"(?<!\s)\s+\z", _DEEPSEEK_SCRIPTS, _DIGITS
    ),
    "deepseek-v3 hunyuan-dense joyai-llm hy_v4": _cut(_THREE_DIGITS, _HAN_AND_KANA, _DEEPSEEK3_WORDS),
    "zonos3": _cut(r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]{2,}[\r\n/]*| +(?!\S)", seam="(?<=[a-z])(?=[0-9])"),
    "gemma4 granite-embed-multi-311m": replace(_LINES, add_bos=True, whole_newlines=True),
    "sarvam-moe domyn-small": _LINES,
}
PRE_TOKENIZERS = {name: family for names, family in FAMILIES.items() for name in names.split()}
