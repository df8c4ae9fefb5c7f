"""A bundle's text settings in our terms: a vocabulary with its start and end tokens, stop strings and a template."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

from ovenbird.base.errors import ModelError
from ovenbird.litert.formats.bundle import Bundle
from ovenbird.litert.formats.flat import damaged
from ovenbird.litert.formats.settings import Affixes, Marker, TextSettings
from ovenbird.vocabulary.importers.tokenizer_files import metadata_from_json
from ovenbird.vocabulary.vocabulary import KEY_PREFIX, Vocabulary

# MediaPipe left it to applications to write Gemma's turns, so most of its Gemma files do not describe them.
_GEMMA_MARKERS = ("<start_of_turn>", "<end_of_turn>")
_GEMMA_ROLES = {
    "user": Affixes("<start_of_turn>user\n", "<end_of_turn>\n"),
    "assistant": Affixes("<start_of_turn>model\n", "<end_of_turn>\n"),
}
_MAX_STOPS = 256


@dataclass(frozen=True)
class BundleText:
    """A bundle's vocabulary, stop strings and chat template."""

    vocabulary: Vocabulary
    stop: tuple[str, ...]
    template: str


def read_text(bundle: Bundle) -> BundleText:
    path = bundle.file.path
    settings = bundle.text
    metadata, build = _tokenizer(bundle)
    # The markers are spelled in the vocabulary, and then become part of it.
    plain = build(metadata)
    markers = (settings.start, settings.suppressed, *settings.stops)
    if wrong := [t for marker in markers if not isinstance(marker, str) for t in marker if not 0 <= t < len(plain)]:
        raise damaged(path, f"its metadata names token {wrong[0]}, and its vocabulary has {len(plain):,}")
    if len(settings.stops) > _MAX_STOPS:
        raise damaged(path, f"it has {len(settings.stops):,} stop tokens, and the limit is {_MAX_STOPS}")
    start = _ids(plain, settings.start)
    if len(start) > 1:
        raise ModelError(f"{path}: its start token {settings.start!r:.60} is not one token; bundle the model again")
    ends, stop = _endings(plain, settings.stops)
    fields = {
        "add_bos_token": bool(start),
        "add_eos_token": False,
        "bos_token_id": start[0] if start else -1,
        "eos_token_id": ends[0] if ends else -1,
        "eos_token_ids": ends,
        "suppress_tokens": settings.suppressed,
    }
    vocabulary = build(metadata | {KEY_PREFIX + key: value for key, value in fields.items()})
    return BundleText(vocabulary, stop, settings.template or _template(settings, vocabulary))


def _tokenizer(bundle: Bundle) -> tuple[dict[str, Any], Callable[[dict[str, Any]], Vocabulary]]:
    path = bundle.file.path
    if isinstance(bundle.tokenizer, str):
        return metadata_from_json(bundle.tokenizer, path), partial(Vocabulary.from_metadata, source=path)
    from ovenbird.litert.sentencepiece_vocabulary import SentencePieceModel, SentencePieceVocabulary

    model = SentencePieceModel(bundle.tokenizer, path, bundle.text.byte_mapped)
    return model.metadata(), partial(SentencePieceVocabulary, model)


def _ids(vocabulary: Vocabulary, marker: Marker) -> list[int]:
    if not isinstance(marker, str):
        return list(marker)
    token = vocabulary.find(marker)
    return vocabulary.encode(marker, parse_special=True, continues=True) if token is None else [token]


def _endings(vocabulary: Vocabulary, stops: Iterable[Marker]) -> tuple[list[int], tuple[str, ...]]:
    """The end tokens and the stop strings.

    A control token adds no text to a reply, so a stop such as ".<|im_end|>\\n" ends it at that token instead.
    """
    ends = []
    texts = []
    for marker in filter(None, stops):
        ids = _ids(vocabulary, marker)
        text = (
            marker if isinstance(marker, str) else b"".join(map(vocabulary.token_bytes, ids)).decode(errors="replace")
        )
        # An unknown character becomes a control token too, but not one that the text spells.
        if controls := [t for t in ids if vocabulary.is_control(t) and vocabulary.spellings[t] in text]:
            ends.append(controls[0])
        elif len(marker) == 1 and not isinstance(marker, str):
            ends += ids
        else:
            texts.append(text)
    return list(dict.fromkeys(ends)), tuple(dict.fromkeys(filter(None, texts)))


def _template(settings: TextSettings, vocabulary: Vocabulary) -> str:
    """Jinja that puts each message between its role's prefix and suffix. Other roles speak as the user."""
    is_gemma = all(vocabulary.find(marker) is not None for marker in _GEMMA_MARKERS)
    roles = {"user": Affixes(), "assistant": Affixes(), **(settings.roles or (_GEMMA_ROLES if is_gemma else {}))}
    # Python's literals are Jinja's too, so the file's text stays text.
    return (
        f"{{% set roles = { ({role: list(affixes) for role, affixes in roles.items()})!a} %}}"
        f"{{{{ {settings.preamble!a} }}}}"
        "{% for message in messages %}"
        "{% set prefix, suffix = roles.get(message.role, roles.user) %}"
        "{{ prefix + message.content + suffix }}"
        "{% endfor %}"
        "{% if add_generation_prompt %}{{ roles.assistant[0] }}{% endif %}"
    )
