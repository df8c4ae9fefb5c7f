"""Fill-in-the-middle prompts, which ask a code model for the text between a prefix and a suffix."""

from collections.abc import Iterable

from ovenbird.base.errors import InputError
from ovenbird.vocabulary.special_tokens import INFILL_SPELLINGS
from ovenbird.vocabulary.vocabulary import Vocabulary

# The keys that name each marker in a GGUF file: today's, and an older one.
_KEYS = {
    "prefix": ("fim_pre", "prefix"),
    "suffix": ("fim_suf", "suffix"),
    "middle": ("fim_mid", "middle"),
    "repository": ("fim_rep",),
    "file": ("fim_sep",),
}


class Infill:
    """The markers that a vocabulary has, by its metadata or by their spellings, and the prompts made of them."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._markers: dict[str, int] = {}
        for role, keys in _KEYS.items():
            named = [vocabulary.named_id(key) for key in keys]
            for token in [*named, *map(vocabulary.find, INFILL_SPELLINGS[role])]:
                if token is not None:
                    self._markers.setdefault(role, token)
        # Codestral puts the suffix first, and so needs no marker for the middle.
        self._suffix_first = vocabulary.find("[SUFFIX]") is not None and "suffix" not in self._markers
        if self._suffix_first:
            found = {role: vocabulary.find(f"[{role.upper()}]") for role in ("prefix", "suffix")}
            self._markers |= {role: token for role, token in found.items() if token is not None}

    @property
    def available(self) -> bool:
        needed = {"prefix", "suffix"} if self._suffix_first else {"prefix", "suffix", "middle"}
        return needed <= self._markers.keys()

    def prompt(self, prefix: str, suffix: str, middle: str, files: Iterable[tuple[str, str]] | None) -> list[int]:
        if not self.available:
            raise InputError("the model has no fill-in-the-middle tokens; use a code model that was trained for it")
        encode = self._vocabulary.encode
        markers = self._markers
        before = [markers["prefix"], *encode(prefix), *encode(middle, continues=True)]
        after = [markers["suffix"], *encode(suffix, continues=True)]
        body = [*after, *before] if self._suffix_first else [*before, *after, markers["middle"]]
        context = [] if files is None else self._repository(files)
        return self._vocabulary.with_bos([*context, *body])

    def _repository(self, files: Iterable[tuple[str, str]]) -> list[int]:
        """Other files as context, with the very words that llama-server uses."""
        encode = self._vocabulary.encode
        markers = self._markers
        ids = [markers["repository"], *encode("myproject\n")] if "repository" in markers else []
        for name, text in files:
            ids += [markers["file"], *encode(f"{name}\n")] if "file" in markers else encode("\n\n--- snippet ---\n\n")
            ids += encode(text)
        if "file" in markers:
            ids += [markers["file"], *encode("filename\n")]
        return ids
