"""Cross-encoders, which transformers saves as sequence classifiers with one label."""

from collections.abc import Mapping

from ovenbird.formats.fields import Fields
from ovenbird.models.convert.conversion import Conversion
from ovenbird.models.head import RANK_POOLING
from ovenbird.models.reader import POOLINGS


def is_cross_encoder(config: Fields) -> bool:
    labels = len(config.section("id2label").items()) or config.count("num_labels", 2)
    return labels == 1 and "ForSequenceClassification" in str(config.values.get("architectures"))


def convert_classifier(
    conversion: Conversion, names: Mapping[str, str], *, activation: str = "tanh", pooling: str = "cls"
) -> Mapping[str, str]:
    """Declare a cross-encoder's head, and return `names` for its tensors. Any other model gets neither."""
    if not is_cross_encoder(conversion.config):
        return {}
    conversion.metadata |= {
        "pooling_type": RANK_POOLING,
        "classifier.pooling_type": POOLINGS.index(pooling),
        "classifier.activation": activation,
    }
    return names
