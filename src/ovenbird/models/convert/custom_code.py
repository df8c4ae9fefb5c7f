"""The Python classes that a checkpoint brings along. None is ever run, so each must be one whose result we know."""

import functools
import logging
import re
from collections.abc import Collection

from ovenbird.formats.fields import Fields

log = logging.getLogger(__name__)

_TASK = re.compile(
    r"(Model|For(CausalLM|ConditionalGeneration|MaskedLM|PreTraining|MultipleChoice|QuestionAnswering"
    r"|(Sequence|Token)Classification))$"
)


def custom_classes(config: Fields) -> list[str]:
    """The models in `auto_map`, as module.Class."""
    entries = config.section("auto_map").items()
    return [str(name).rpartition("--")[2] for kind, name in entries if kind.startswith("AutoModel")]


def names_class(config: Fields, family: str) -> bool:
    """Whether the checkpoint is for a class whose name starts so."""
    named = config.values.get("architectures")
    classes = [*custom_classes(config), *(named if isinstance(named, list) else [])]
    return any(str(name).rpartition(".")[2].startswith(family) for name in classes)


def check_custom_code(config: Fields, known: Collection[str], *, embeds: bool) -> None:
    """`known` has the classes that the architecture implements, as module.Class without an ending such as "Model".

    Publishers also ship a copy of transformers' own file, under its own names, for its older releases. But an embedding
    model that does so has usually removed the causal mask from it.
    """
    model_type = str(config.values.get("model_type"))
    copy = f"modeling_{model_type}.{model_type.replace('_', '')}"
    for name in custom_classes(config):
        family = _TASK.sub("", name).lower()
        if family in map(str.lower, known):
            continue
        if embeds or family != copy:
            advice = "no code from a model's repository runs. If it changes nothing, remove auto_map from a copy"
            raise config.unsupported(f"the custom code {name:.80} in auto_map", advice)
        _note_copy(str(config.source), name.partition(".")[0])


@functools.cache
def _note_copy(source: str, module: str) -> None:
    log.warning("%s: %s.py in auto_map is not run; it is taken for a copy of transformers' own", source, module)
