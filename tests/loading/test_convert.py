import json
import shutil
import tracemalloc
from contextlib import suppress

import gguf
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import save_file

from ovenbird import ModelError, OptionError
from ovenbird.formats.checkpoint import WEIGHTS, read_checkpoint
from ovenbird.formats.gguf import read_gguf
from ovenbird.formats.tensor import Tensor
from ovenbird.loading.convert import check_checkpoint, convert_checkpoint
from ovenbird.models import build_model
from tests.models.running import llama_cpp_logits, outputs_of, tiny
from tests.support import MODELS, expected_logits, fixture_path, relative_error


class Checkpoint:
    """A copy of a tiny checkpoint, to be changed and converted."""

    def __init__(self, parent, model="llama", source=None):
        self.folder, self.target = parent / "checkpoint", parent / "model.gguf"
        self.folder.mkdir()
        for path in (source or fixture_path(f"models/{model}/checkpoint")).iterdir():
            shutil.copyfile(path, self.folder / path.name)
        self.config = json.loads((self.folder / "config.json").read_text("utf-8"))

    def write(self, name, value):
        (self.folder / name).parent.mkdir(exist_ok=True)
        (self.folder / name).write_text(json.dumps(value))

    def configure(self, without=(), **fields):
        self.write("config.json", {key: value for key, value in self.config.items() if key not in without} | fields)

    def change_weights(self, change):
        weights = change({name: tensor.to_array().copy() for name, tensor in read_checkpoint(self.folder).items()})
        (self.folder / WEIGHTS).unlink()
        save_file({name: values for name, values in weights.items() if values is not None}, self.folder / WEIGHTS)

    def convert(self, *arguments, **options):
        convert_checkpoint(self.folder, self.target, *arguments, **options)
        return read_gguf(self.target)


@pytest.fixture
def checkpoint(tmp_path):
    return Checkpoint(tmp_path)


def error_of(file, model):
    tokens, expected = expected_logits(model)
    return relative_error(outputs_of(file, tokens), expected)


def test_weights_keep_their_type_and_values(tmp_path):
    checkpoint = Checkpoint(tmp_path, "qwen3")
    convert_checkpoint(checkpoint.folder, checkpoint.target, name="Tiny")
    written = {tensor.name: tensor for tensor in gguf.GGUFReader(checkpoint.target).tensors}
    source = read_checkpoint(checkpoint.folder)
    assert written.keys() == tiny("qwen3").tensors.keys()
    assert written["blk.1.attn_q.weight"].tensor_type.name == "BF16"
    assert (
        written["blk.1.attn_q.weight"].data.tobytes() == source["model.layers.1.self_attn.q_proj.weight"].data.tobytes()
    )
    assert np.array_equal(written["output_norm.weight"].data, source["model.norm.weight"].to_array())
    assert read_gguf(checkpoint.target).metadata["general.name"] == "Tiny"


@pytest.mark.parametrize("kind", ["q8_0", "q5_1", "q5_0", "q4_1", "q4_0", "f16", "bf16", "f32"])
def test_quantising(kind, checkpoint):
    exact = checkpoint.convert()
    checkpoint.target = checkpoint.target.with_name("quantised.gguf")
    file = checkpoint.convert(kind.upper())
    types = {name: tensor.type.name.lower() for name, tensor in file.tensors.items()}
    assert types["blk.0.attn_q.weight"] == types["token_embd.weight"] == kind
    assert types["output.weight"] == ("q8_0" if kind.startswith("q") else kind)
    assert types["output_norm.weight"] == "f32"
    for name, tensor in file.tensors.items():
        values = exact.tensors[name].to_array()
        plain = Tensor.from_array(name, values, tensor.type)
        if tensor.type.name.startswith(("Q4", "Q5")):  # their scales are searched for
            assert relative_error(tensor.to_array(), values) < relative_error(plain.to_array(), values)
        else:
            assert tensor.data.tobytes() == plain.data.tobytes()


@pytest.mark.peers
@pytest.mark.parametrize("kind", [None, "q8_0", "q4_0"])
@pytest.mark.parametrize("model", ["llama", "qwen35moe", "gpt2", "mamba2", "gemma4"])
def test_llama_cpp_runs_bfloat16_and_quantised_files(model, kind, tmp_path):
    checkpoint, (tokens, _) = Checkpoint(tmp_path, model), expected_logits(model)
    ours = outputs_of(checkpoint.convert(kind), tokens)
    errors = sorted(map(relative_error, llama_cpp_logits(checkpoint.target, tokens), ours))
    assert errors[len(errors) // 2] < 0.2  # llama.cpp rounds activations, and random weights amplify that


def test_types_that_cannot_be_made_or_cannot_hold_the_weights(checkpoint):
    with pytest.raises(OptionError, match=r"q4_k_m.*q8_0.*not 'iq2_xs'"):
        checkpoint.convert("iq2_xs")
    checkpoint.change_weights(lambda weights: weights | {"lm_head.weight": weights["lm_head.weight"] * 1e9})
    with pytest.raises(OptionError, match=r"lm_head.*F16 cannot hold"):
        checkpoint.convert("f16")


def test_an_interrupted_conversion_leaves_the_earlier_file(checkpoint):
    def interrupt(done, total):
        if done > total / 2:
            raise KeyboardInterrupt

    checkpoint.target.write_bytes(b"earlier")
    with pytest.raises(KeyboardInterrupt):
        checkpoint.convert(progress=interrupt)
    assert checkpoint.target.read_bytes() == b"earlier"
    assert sorted(checkpoint.target.parent.iterdir()) == [checkpoint.folder, checkpoint.target]


def test_large_matrices_are_streamed_with_progress(checkpoint):
    size, reports = 1 << 17, []
    shapes = {"gate_proj": (size, 128), "up_proj": (size, 128), "down_proj": (128, size)}
    large = {f"model.layers.0.mlp.{name}.weight": np.ones(shape, np.float16) for name, shape in shapes.items()}
    checkpoint.change_weights(lambda weights: {n: w for n, w in weights.items() if "layers.1" not in n} | large)
    checkpoint.configure(intermediate_size=size, num_hidden_layers=1)
    tracemalloc.start()
    checkpoint.convert("f32", progress=lambda *report: reports.append(report))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < size * 128 * 4 / 3
    assert len(reports) > 48 and reports == sorted(reports) and reports[-1][0] == reports[-1][1]


@pytest.mark.parametrize(
    "model", ["llama3-rope", "qwen3-yarn", "phi3-longrope", "gemma3", "gemma2", "qwen35", "smollm3"]
)
def test_the_spellings_of_transformers_4(model, tmp_path):
    checkpoint = Checkpoint(tmp_path, model)
    rope = checkpoint.config["rope_parameters"]
    rope = dict(rope.get("full_attention", rope))
    beside = {key: rope.pop(key) for key in ("rope_theta", "partial_rotary_factor") if key in rope}
    kind = rope.pop("rope_type").replace("longrope", "su")
    scaling = None if kind == "default" else {"type": kind, **rope}
    checkpoint.configure(["rope_parameters", "layer_types", "no_rope_layers"], rope_scaling=scaling, **beside)
    assert error_of(checkpoint.convert(), model) < 0.002


def test_yarn_added_by_hand_keeps_the_base_and_lengthens_the_context(checkpoint):
    yarn = {"type": "yarn", "factor": 4, "original_max_position_embeddings": 256}
    checkpoint.configure(rope_parameters={"rope_type": "default", "rope_theta": 5e5}, rope_scaling=yarn)
    metadata = checkpoint.convert().metadata
    found = [metadata[f"llama.{key}"] for key in ("rope.freq_base", "rope.scaling.type", "context_length")]
    assert found == [5e5, "yarn", 1024]


@pytest.mark.parametrize("prefix", ["language_model.model.", "model.language_model."])
def test_a_multimodal_wrapper_gives_its_text_part(prefix, checkpoint):
    vision = {"vision_tower.vision_model.encoder.layers.0.self_attn.q_proj.weight": np.ones((4, 4), np.float32)}
    checkpoint.change_weights(lambda weights: {n.replace("model.", prefix): w for n, w in weights.items()} | vision)
    checkpoint.write("config.json", {"model_type": "llava", "text_config": checkpoint.config})
    assert error_of(checkpoint.convert(), "llama") < 0.002


def declare_pooling(checkpoint, pooling, *more):
    modules = [{"type": f"sentence_transformers.models.{kind}", "path": f"1_{kind}"} for kind in ("Pooling", *more)]
    checkpoint.write("modules.json", [{"type": "sentence_transformers.models.Transformer", "path": ""}, *modules])
    checkpoint.write("1_Pooling/config.json", pooling)


@pytest.mark.parametrize(
    ("pooling", "more", "expected"),
    [
        ({"pooling_mode_lasttoken": True, "pooling_mode_mean_tokens": False}, ["Normalize"], ("last", True)),
        ({"pooling_mode": "mean"}, [], ("mean", False)),
    ],
)
def test_a_decoder_that_embeds_keeps_its_pooling_and_has_no_logits(pooling, more, expected, checkpoint):
    declare_pooling(checkpoint, pooling, *more)
    checkpoint.change_weights(lambda w: {n.removeprefix("model."): w[n] for n in w if n != "lm_head.weight"})
    built = build_model(checkpoint.convert())
    assert (built.head.pooling, built.head.normalized) == expected
    assert list(built.graph.outputs) == ["hidden"]


@pytest.mark.parametrize(
    ("pooling", "more", "message"),
    [
        ({"pooling_mode_max_tokens": True}, [], "max_tokens"),
        ({"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": True}, [], "cls_token and mean_tokens"),
        ({"pooling_mode": "mean"}, ["LSTM"], "module LSTM"),
        ({"pooling_mode_cls_token": True}, [], "first-token pooling in a causal model"),
    ],
)
def test_other_pooling_is_refused(pooling, more, message, checkpoint):
    declare_pooling(checkpoint, pooling, *more)
    with pytest.raises(ModelError, match=message):
        checkpoint.convert()


def test_an_output_matrix_is_dropped_only_if_it_repeats_the_embeddings(checkpoint):
    checkpoint.configure(tie_word_embeddings=True)
    assert "output.weight" in checkpoint.convert().tensors
    checkpoint.change_weights(lambda weights: weights | {"lm_head.weight": weights["model.embed_tokens.weight"]})
    assert "output.weight" not in checkpoint.convert().tensors


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"model_type": "falcon"}, "'falcon' is not supported"),
        ({"model_type": "paligemma", "text_config": {"model_type": "gemma"}}, "'paligemma' is not supported"),
        ({"model_type": "whisper"}, "ovenbird transcribe"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "quantised by bitsandbytes"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"auto_map": {"AutoModel": "owner/repo--modeling_mine.LlamaModel"}}, "custom code modeling_mine.LlamaModel"),
        ({"auto_map": {"AutoModelForCausalLM": "modeling_llama.BitLlamaForCausalLM"}}, "custom code"),
    ],
)
def test_an_unsupported_model_is_refused_before_its_weights_are_fetched(fields, message, checkpoint):
    checkpoint.configure(**fields)
    (checkpoint.folder / WEIGHTS).unlink()
    with pytest.raises(ModelError, match=message):
        check_checkpoint(checkpoint.folder)


@pytest.mark.parametrize(
    ("fields", "tensors", "message"),
    [
        ({"hidden_act": "relu2"}, {}, "hidden_act = 'relu2'"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, {}, "rope_scaling.rope_type = 'dynamic'"),
        ({"num_attention_heads": "4"}, {}, "num_attention_heads must be a whole number"),
        ({"num_key_value_heads": 4}, {}, r"shape \[64, 128\] of model.layers.0.self_attn.k_proj"),
        ({"intermediate_size": 65}, {}, "feed_forward_length = 65"),
        ({"num_hidden_layers": 1}, {}, "block_count is 1"),
        ({}, {"lm_head.weight": None}, "lm_head.weight is missing"),
        ({}, {"model.layers.0.self_attn.sinks": np.ones(4, np.float32)}, "self_attn.sinks is not supported"),
        ({}, {"linear.weight": np.ones((4, 128), np.float32)}, "linear.weight is not supported"),
        ({}, {"model.embed_scale": np.ones(1, np.float32)}, "embed_scale is not supported"),
        ({}, {"model.layers.7.adapter.weight": np.ones((4, 4), np.float32)}, "adapter.weight is not supported"),
        ({}, {"model.layers.0.self_attn.q_proj.bias": np.ones(128, np.float32)}, "attention_bias is not set"),
        ({"partial_rotary_factor": 0.5}, {}, "partial_rotary_factor"),
        ({"architectures": ["LlamaBidirectionalModel"]}, {}, "LlamaBidirectionalModel"),
    ],
)
def test_a_variant_or_a_contradiction_is_named_and_nothing_is_written(fields, tensors, message, checkpoint):
    checkpoint.configure(**fields)
    checkpoint.change_weights(lambda weights: weights | tensors)
    with pytest.raises(ModelError, match=rf"config\.json: .*{message}"):
        checkpoint.convert()
    assert list(checkpoint.target.parent.iterdir()) == [checkpoint.folder]


@pytest.mark.parametrize(
    ("model", "fields"),
    [
        ("gpt2", {"scale_attn_weights": False}),
        ("gpt2", {"is_causal": False}),
        ("gemma", {"use_bidirectional_attention": 1}),
    ],
)
def test_a_field_that_the_conversion_does_not_read_must_have_its_default(model, fields, tmp_path):
    checkpoint = Checkpoint(tmp_path, model)
    checkpoint.configure(**fields)
    with pytest.raises(ModelError, match=f"{min(fields)} = .* is not supported"):
        checkpoint.convert()


def test_stale_fields_and_the_tensors_of_other_parts_do_no_harm(checkpoint, caplog):
    stale = {"is_llama_config": True, "rope_interleaved": False, "sliding_window": 4, "hidden_activation": "gelu"}
    auto_map = {"AutoConfig": "configuration_mine.Config", "AutoTokenizer": "Xenova/gpt-4o"}
    checkpoint.configure(**stale, partial_rotary_factor=1.0, unsloth_fixed=True, auto_map=auto_map)
    names = ["mtp.fc.weight", "model.visual.merger.weight", "v_head.summary.weight", "model.rotary_emb.inv_freq"]
    checkpoint.change_weights(lambda weights: weights | dict.fromkeys(names, np.ones((4, 4), np.float32)))
    assert error_of(checkpoint.convert(), "llama") < 0.002
    assert not caplog.records


@pytest.mark.parametrize(
    ("model", "name"),
    [
        ("phi3", "microsoft/Phi-3-mini-4k-instruct--modeling_phi3.Phi3ForCausalLM"),
        ("deepseek2", "modeling_deepseek.DeepseekV2ForCausalLM"),
        ("nemotron-h-moe", "modeling_nemotron_h.NemotronHForCausalLM"),
        ("lfm3", "modeling_lfm3.Lfm3ForCausalLM"),
    ],
)
def test_published_code_that_transformers_took_over_is_known(model, name, tmp_path, caplog):
    checkpoint = Checkpoint(tmp_path, model)
    checkpoint.configure(auto_map={"AutoModelForCausalLM": name})
    check_checkpoint(checkpoint.folder)
    assert not caplog.records


def test_a_file_with_transformers_own_names_is_taken_for_a_copy_unless_the_model_embeds(checkpoint, caplog):
    checkpoint.configure(auto_map={"AutoModel": "modeling_llama.LlamaModel"})
    check_checkpoint(checkpoint.folder)
    assert "modeling_llama.py in auto_map is not run" in caplog.text
    declare_pooling(checkpoint, {"pooling_mode": "mean"})
    with pytest.raises(ModelError, match="custom code"):
        check_checkpoint(checkpoint.folder)


JSON = st.one_of(
    st.integers(-1, 70),
    st.floats(),
    st.sampled_from([None, True, False, "", "yarn", 1 << 24, 1 << 70, [], [1, 2], {}, {"1": 2}, [{}], 1e-29, 1e38]),
)


@settings(max_examples=150)
@given(st.sampled_from(MODELS), st.data())
def test_any_configuration_gives_a_model_or_a_model_error(tmp_path_factory, model, data):
    checkpoint = Checkpoint(tmp_path_factory.mktemp("fuzzed"), model)
    rope = checkpoint.config.get("rope_parameters")
    for fields in filter(None, [rope, checkpoint.config]):
        fields |= data.draw(st.dictionaries(st.sampled_from(sorted(fields)), JSON, max_size=2))
    checkpoint.configure()
    with suppress(ModelError):
        assert build_model(checkpoint.convert()).vocabulary_size == 288
    shutil.rmtree(checkpoint.folder.parent)
