"""The models of tests/fixtures/make.py against transformers' output."""

import numpy as np
import pytest

from ovenbird.base.options import Options
from ovenbird.loading.readers import load_model
from tests.models.running import outputs_of
from tests.support import DEVICES, fixture_path, relative_error


@pytest.mark.parametrize(("form", "device"), [("checkpoint", "reference"), *(("model.gguf", d) for d in DEVICES)])
@pytest.mark.parametrize(("kind", "output"), [("mistral3", "logits"), ("bert", "hidden"), ("nomic-bert", "hidden")])
def test_a_model_matches_transformers(kind, output, form, device):
    expected = np.load(fixture_path(f"made/{kind}/expected.npz"))
    file = load_model(fixture_path(f"made/{kind}/{form}"), Options()).file
    assert file.metadata["general.architecture"] == kind
    actual = outputs_of(file, expected["tokens"].tolist(), output, device=device)
    assert relative_error(actual, expected[output]) < 0.002
