"""One tiny Llama in every weight type, as llama.cpp quantised it."""

from dataclasses import replace

import pytest

from ovenbird.formats.gguf import read_gguf
from ovenbird.formats.tensor import Tensor
from tests.models.running import llama_cpp_logits, outputs_of
from tests.support import expected_logits, fixture_path, relative_error

TYPES = (
    "BF16", "IQ1_M", "IQ1_S", "IQ2_S", "IQ2_XS", "IQ2_XXS", "IQ3_S", "IQ3_XXS", "IQ4_NL", "IQ4_XS", "MXFP4", "Q2_K",
    "Q3_K", "Q4_0", "Q4_1", "Q4_K", "Q5_0", "Q5_1", "Q5_K", "Q6_K", "Q8_0", "TQ1_0", "TQ2_0", "Q1_0", "Q2_0",
)  # fmt: skip


def quantised_file(kind, folder):
    if kind not in ("Q1_0", "Q2_0"):
        return fixture_path(f"quants/{kind}.gguf")
    from benchmarks.llama import quantize

    quantize(fixture_path("quants/BF16.gguf"), folder / "model.gguf", kind)
    return folder / "model.gguf"


@pytest.mark.peers
@pytest.mark.parametrize("device", ["cpu", "openvino"])
@pytest.mark.parametrize("kind", TYPES)
def test_logits_are_about_as_exact_as_those_of_llama_cpp(kind, device, tmp_path):
    path, (tokens, _) = quantised_file(kind, tmp_path), expected_logits("llama")
    file = read_gguf(path)
    assert kind in {tensor.type.name for tensor in file.tensors.values()}
    floats = {name: Tensor.from_array(name, tensor.to_array()) for name, tensor in file.tensors.items()}
    exact = outputs_of(replace(file, tensors=floats), tokens)
    theirs = relative_error(llama_cpp_logits(path, tokens), exact)
    assert theirs < 0.1  # or "exact" is not the same model
    assert relative_error(outputs_of(file, tokens, device=device), exact) <= 1.5 * theirs + 0.002
