"""A conversion without the weights, which finds an unsupported variant before they are downloaded."""

from collections.abc import Callable

from ovenbird.base.errors import ModelError
from ovenbird.formats.fields import UnsupportedError
from ovenbird.models.convert.config import Config
from ovenbird.models.convert.conversion import Conversion


def refuse_variants(convert: Callable[[Conversion], None], config: Config) -> None:
    """Any other fault may only mean that a tensor is not there yet, and is left to the real conversion."""
    try:
        convert(Conversion(config, {}))
    except UnsupportedError:
        raise
    except ModelError:
        return
    config.skip("tie_word_embeddings")  # which is settled afterwards, from the tensors
    config.check_leftovers()
