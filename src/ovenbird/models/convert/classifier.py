"""Sequence classifiers. One with a single label is a cross-encoder, which reranks."""

from collections.abc import Mapping

from ovenbird.formats.fields import Fields
from ovenbird.models.convert.conversion import Conversion
from ovenbird.models.head import MAX_LABELS, PROBLEM_TYPES, RANK_POOLING
from ovenbird.models.reader import POOLINGS


def is_classifier(config: Fields) -> bool:
    return "ForSequenceClassification" in str(config.values.get("architectures"))


def convert_classifier(
    conversion: Conversion, names: Mapping[str, str], *, activation: str = "tanh", pooling: str = "cls"
) -> Mapping[str, str]:
    """Declare a classifier's head, and return `names` for its tensors. Any other model gets neither."""
    config = conversion.config
    if not is_classifier(config):
        return {}
    conversion.metadata |= {
        "pooling_type": RANK_POOLING,
        "classifier.pooling_type": POOLINGS.index(pooling),
        "classifier.activation": activation,
    }
    if len(labels := _labels(config)) > 1:
        conversion.metadata["classifier.output_labels"] = labels
        conversion.metadata["classifier.problem_type"] = config.choice("problem_type", PROBLEM_TYPES, PROBLEM_TYPES[0])
    return names


def _labels(config: Fields) -> list[str]:
    """transformers leaves out the names that it made up, and their number if that is 2."""
    named = dict(config.section("id2label").items())
    if not named:
        return [f"LABEL_{index}" for index in range(config.count("num_labels", 2, most=MAX_LABELS))]
    if named.keys() != set(map(str, range(len(named)))):
        raise config.damaged("id2label must number its labels from 0, with no gaps")
    return [str(named[str(index)]) for index in range(len(named))]
