import gguf
import numpy as np
import pytest

from ovenbird import Engine, ModelError
from ovenbird.base.options import Options
from ovenbird.conversion import convert
from ovenbird.formats.gguf import read_gguf
from ovenbird.formats.gguf_writer import Entry
from ovenbird.formats.tensor import Tensor, TensorType
from ovenbird.loading.readers import load_model
from ovenbird.models.convert.conversion import Planned
from ovenbird.quantise.importance import guess_guide
from ovenbird.quantise.mixes import MIXES, choose_types
from tests.support import expected_logits, fixture_path, relative_error, write_gguf

WIDE = fixture_path("quants/BF16.gguf")  # its rows are long enough for K types
K_MIXES = [name for name, mix in MIXES.items() if mix.output == TensorType.Q6_K]


def types_of(path):
    return {name: tensor.type.name for name, tensor in read_gguf(path).tensors.items()}


def fields_of(path):
    fields = gguf.GGUFReader(path).fields.items()
    return {key: (field.types, field.contents()) for key, field in fields if not key.startswith("GGUF.")}


def test_a_gguf_file_keeps_its_metadata_with_every_type(tmp_path):
    original = read_gguf(WIDE)
    source = write_gguf(tmp_path / "source.gguf", {**original.metadata, "own": [[1, 2], [-3]]}, original.tensors)
    convert(source, tmp_path / "out.gguf", quantize="Q4_K")
    label = ([gguf.GGUFValueType.UINT32], gguf.LlamaFileType.MOSTLY_Q4_K_M)
    version = ([gguf.GGUFValueType.UINT32], 2)
    labels = {"general.file_type": label, "general.quantization_version": version}
    about_the_model = {key: field for key, field in fields_of(source).items() if "imatrix" not in key}
    assert fields_of(tmp_path / "out.gguf") == about_the_model | labels
    assert set(types_of(tmp_path / "out.gguf").values()) == {"F32", "Q4_K", "Q6_K"}


def test_shards_become_one_file(tmp_path):
    convert(fixture_path("split/llama-00002-of-00003.gguf"), tmp_path / "whole.gguf")
    tokens, expected = expected_logits("llama")
    with Engine(tmp_path / "whole.gguf", device="reference") as engine:
        assert relative_error(engine.logits(tokens), expected) < 0.002


def test_only_a_model_is_taken(tmp_path):
    with pytest.raises(ModelError, match="is an adapter"):
        convert(fixture_path("lora/adapter.gguf"), tmp_path / "out.gguf", quantize="q4_0")
    with pytest.raises(ModelError, match="takes a checkpoint"):
        convert(fixture_path("litert/llama-f32.task"), tmp_path / "out.gguf")


def test_an_engine_takes_a_mix_and_short_rows_get_a_type_that_is_as_fine():
    tokens, expected = expected_logits("llama")
    with Engine(fixture_path("models/llama/checkpoint"), quantize="q4_k_m", device="reference") as engine:
        assert {node.op.tensor.type.name for node in engine.graph.weights} >= {"Q5_0", "Q8_0"}
        assert relative_error(engine.logits(tokens), expected) < 0.25


def test_an_engines_q4_0_is_rounded_as_it_was_when_sessions_were_saved_with_it():
    checkpoint = fixture_path("models/llama/checkpoint")
    exact, rounded = (load_model(checkpoint, Options(quantize=kind)).file.tensors for kind in (None, "q4_0"))
    for name, tensor in rounded.items():
        assert tensor.data.tobytes() == gguf.quants.quantize(exact[name].to_array(), tensor.type).tobytes()


def test_half_of_the_layers_are_favoured():
    tensors = {f"blk.{layer}.ffn_down_exps.weight": Entry(TensorType.F16, (4, 8, 256)) for layer in range(16)}
    types = choose_types(MIXES["q4_k_m"], {"general.architecture": "llama"}, tensors)
    assert [layer for layer, name in enumerate(tensors) if types[name].name == "Q6_K"] == [0, 1, 4, 7, 10, 13, 14, 15]


def test_a_large_gain_in_the_norm_before_a_matrix_makes_its_column_important():
    gains = Planned.of(Tensor.from_array("", np.array([0.1, 1, 1, 1, 5])))
    matrix = Planned.of(Tensor.from_array("", np.ones((2, 5))))
    after_norms = ("token_embd", "blk.3.attn_v", "blk.3.ffn_up_exps")
    others = ("blk.3.attn_output", "blk.3.ffn_down", "blk.4.attn_v")
    tensors = {f"{name}_norm.weight": gains for name in ("output", "blk.3.attn", "blk.3.ffn")}
    tensors |= {f"{name}.weight": matrix for name in after_norms + others}
    for name in after_norms:
        assert guess_guide(f"{name}.weight", tensors).importance.tolist() == [1, 1, 1, 1, 25]
    assert not any(guess_guide(f"{name}.weight", tensors) for name in others)


@pytest.mark.peers
@pytest.mark.parametrize("name", K_MIXES)
def test_llama_cpp_runs_each_mix_and_makes_no_smaller_file(name, tmp_path):
    from benchmarks.llama import quantize
    from tests.models.running import llama_cpp_logits, outputs_of

    (ours,) = convert(WIDE, tmp_path / "ours.gguf", quantize=name)
    tokens = list(range(3, 40))
    assert relative_error(llama_cpp_logits(ours, tokens), outputs_of(read_gguf(ours), tokens)) < 0.1
    if name != "q2_k_s":  # which llama.cpp makes only with an importance matrix
        quantize(WIDE, tmp_path / "theirs.gguf", name.upper())
        assert types_of(ours) == types_of(tmp_path / "theirs.gguf")
