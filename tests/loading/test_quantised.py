"""Quantised checkpoints: against the logits of their own libraries, and in variants that are packed here."""

import json
import re

import gguf
import numpy as np
import pytest

from benchmarks import checkpoints
from benchmarks.checkpoints import Stored, write_safetensors
from ovenbird import Engine, ModelError
from ovenbird.conversion import convert
from ovenbird.formats.checkpoint import WEIGHTS, read_checkpoint, read_entries
from ovenbird.formats.gguf import read_gguf
from ovenbird.formats.quantised import read_weights
from ovenbird.formats.quants import FLOAT_TYPES
from ovenbird.formats.tensor import Tensor, TensorType
from ovenbird.loading.convert import check_checkpoint, convert_checkpoint
from ovenbird.loading.convert_output import write_planned
from ovenbird.models.convert.conversion import Planned
from tests.cli.invoking import invoke
from tests.loading.test_convert import Checkpoint
from tests.models.running import edited, llama_cpp_logits, outputs_of, tiny
from tests.support import fixture_path, relative_error

# Each fixture, the type of its matrices in memory, and their type in a file for llama.cpp.
PUBLISHED = {
    "fp8-block": ("FP8_G128", "F16"),
    "gptq": ("INT4_G128", "Q4_0"),
    "gptq-desc-act": ("INT4_G128", "F16"),
    "awq": ("INT4_G128", "Q5_0"),
    "w4a16": ("INT4_G128", "Q4_0"),
    "nvfp4": ("NVFP4", "NVFP4"),
    "mlx-4bit": ("AFFINE4_G64_BF16", "Q4_1"),
}
VARIANTS = {
    "gptq 8 bits": (checkpoints.gptq(8, 32, sym=False), "INT8_G32"),
    "gptq 3 bits, v2": (checkpoints.gptq(3, 64, sym=False, version="gptq_v2"), "INT3_G64"),
    "gptq 2 bits, shuffled": (checkpoints.gptq(2, 16, desc_act=True, sym=False), "INT2_G16"),
    "gptq by row": (checkpoints.gptq(4, -1), "INT4_G64"),
    "gptq with a short last group": (checkpoints.gptq(4, 128, desc_act=True), "INT4_G64"),
    "awq": (checkpoints.awq(32), "INT4_G32"),
    "w4a16 with zero points": (checkpoints.compressed_integers(4, 64, symmetric=False, actorder=True), "INT4_G64"),
    "w6a16": (checkpoints.compressed_integers(6, 32, symmetric=False, kind="F16"), "INT6_G32"),
    "w8a16": (checkpoints.compressed_integers(8, -1, kind="F32"), "INT8_G64"),
    "w8a8": (checkpoints.compressed_integers(8, -1, symmetric=False, packed=False), "INT8_G64"),
    "fp8 by tensor": (checkpoints.fp8(None), "FP8_G64"),
    "fp8 with partial blocks": (checkpoints.fp8((128, 128)), "FP8_G64"),
    **{f"fp8 {each}": (checkpoints.compressed_fp8(each), "FP8_G64") for each in ("tensor", "channel", "block")},
    "modelopt": (checkpoints.nvfp4("modelopt"), "NVFP4"),
    **{f"mlx {bits}": (checkpoints.mlx(bits, 32, "F16"), f"AFFINE{bits}_G32_F16") for bits in (2, 3, 5, 6, 8)},
}
SHUFFLED = checkpoints.gptq(4, 32, desc_act=True, sym=False)
LINEAR = re.compile(r".*\.(\w*proj\w*|w[123]|(in|out)put_linear)\.weight")


def published(kind):
    expected = np.load(fixture_path(f"quantised-checkpoints/{kind}/checkpoint").with_name("expected.npz"))
    return fixture_path(f"quantised-checkpoints/{kind}/checkpoint"), expected["tokens"].tolist(), expected["logits"]


def cached(folder, target):
    convert_checkpoint(folder, target, for_cache=True)
    return read_gguf(target)


def write_matrix(folder, format, weights, change=lambda tensors: None):
    """A checkpoint of one matrix. Returns its values."""
    tensors, values = format.pack(weights)
    tensors = {f"a{ending}": stored for ending, stored in tensors.items()}
    change(tensors)
    write_safetensors(folder / WEIGHTS, tensors)
    (folder / "config.json").write_text(json.dumps({"model_type": "llama", **format.settings}))
    return values


def noise(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def quantise(folder, model, format, chosen=LINEAR.fullmatch):
    """A tiny checkpoint in this format, and the file of one that has the same values as floats."""
    (folder / "floats").mkdir()
    source = fixture_path(f"{'families' if model in ('qwen3next', 'falcon-h1') else 'models'}/{model}/checkpoint")
    exact = Checkpoint(folder / "floats", source=source)
    packed = Checkpoint(folder, source=source)
    tensors = {}
    values = {}
    for name, array in one_matrix_each(read_checkpoint(exact.folder)).items():
        values[name] = array
        if array.ndim == 2 and len(array) % 8 == 0 and chosen(name):
            parts, values[name] = format.pack(array)
            tensors |= {name.removesuffix(".weight") + ending: stored for ending, stored in parts.items()}
        else:
            tensors[name] = Stored("F32", array)
    write_safetensors(exact.folder / WEIGHTS, {name: checkpoints.floats(a, "F32")[0] for name, a in values.items()})
    write_safetensors(packed.folder / WEIGHTS, tensors)
    packed.configure(**format.settings)
    return packed, exact.convert()


def one_matrix_each(tensors):
    """Quantisers take fused experts apart."""
    arrays = {name: tensor.to_array() for name, tensor in tensors.items()}
    for name in [name for name in arrays if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        mixture, _, fused = name.rpartition(".")
        parts = fused.split("_")[:-1]
        for number, matrix in enumerate(arrays.pop(name)):
            for part, half in zip(parts, np.split(matrix, len(parts)), strict=True):
                arrays[f"{mixture}.{number}.{part}_proj.weight"] = half
    return arrays


@pytest.mark.parametrize("kind", PUBLISHED)
def test_a_published_format_keeps_its_values_and_its_size(kind, tmp_path):
    folder, tokens, expected = published(kind)
    file = cached(folder, tmp_path / "model.gguf")
    assert file.tensors["blk.0.attn_q.weight"].type.name == PUBLISHED[kind][0]
    assert sum(tensor.nbytes for tensor in file.tensors.values()) < 1.15 * (folder / WEIGHTS).stat().st_size
    assert relative_error(outputs_of(file, tokens), expected) < 0.002


@pytest.mark.peers
@pytest.mark.parametrize("device", ["cpu", "openvino"])
@pytest.mark.parametrize("kind", PUBLISHED)
def test_a_published_format_is_as_exact_as_q4_0(kind, device, tmp_path):
    folder, tokens, expected = published(kind)
    convert_checkpoint(folder, tmp_path / "q4_0.gguf", "q4_0")
    rounded = read_gguf(tmp_path / "q4_0.gguf")
    usual = relative_error(outputs_of(rounded, tokens, device=device), outputs_of(rounded, tokens))
    with Engine(folder, device=device, threads=1) as engine:
        assert relative_error(engine.logits(tokens), expected) < 1.1 * usual + 0.002


@pytest.mark.parametrize("kind", PUBLISHED)
def test_convert_writes_only_what_ggml_has(kind, tmp_path):
    folder, tokens, expected = published(kind)
    convert_checkpoint(folder, tmp_path / "model.gguf")
    types = {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(tmp_path / "model.gguf").tensors}
    assert types["blk.0.attn_q.weight"] == PUBLISHED[kind][1]
    assert not [name for name in types if name.endswith(".order")]
    assert relative_error(outputs_of(read_gguf(tmp_path / "model.gguf"), tokens), expected) < 0.002


@pytest.mark.peers
@pytest.mark.parametrize("quantize", [None, "q8_0"])
@pytest.mark.parametrize("kind", PUBLISHED)
def test_llama_cpp_runs_what_convert_writes(kind, quantize, tmp_path):
    folder, tokens, expected = published(kind)
    convert_checkpoint(folder, tmp_path / "model.gguf", quantize)
    assert relative_error(llama_cpp_logits(tmp_path / "model.gguf", tokens), expected) < 0.05


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_variant_is_read_exactly(variant, tmp_path):
    format, kind = VARIANTS[variant]
    weights = noise(160, 192)
    weights[0] = np.abs(weights[0])  # so that its zero points are 0
    values = write_matrix(tmp_path, format, weights)
    (matrix,) = read_weights(tmp_path).values()
    assert matrix.type.name == kind
    np.testing.assert_allclose(matrix.to_array(), values, rtol=2e-5 if variant == "w8a16" else 3e-7)
    np.testing.assert_array_equal(matrix.slice_rows(5, 131).to_array(), matrix.to_array()[5:131])


@pytest.mark.parametrize("variant", ["gptq with a short last group", "fp8 by tensor", "modelopt"])
def test_rows_that_fit_no_block_become_floats(variant, tmp_path):
    values = write_matrix(tmp_path, VARIANTS[variant][0], noise(8, 144))
    np.testing.assert_allclose(read_weights(tmp_path)["a.weight"].to_array(), values, rtol=3e-7)


@pytest.mark.parametrize(
    ("model", "format"),
    [
        ("qwen35moe", SHUFFLED),  # experts, and rows and columns that the conversion reorders
        ("qwen35", checkpoints.fp8((32, 32))),
        ("mixtral", checkpoints.nvfp4("modelopt")),
        ("phi3", checkpoints.awq(64)),  # fused matrices
        ("deepseek2", SHUFFLED),  # a matrix that is cut up by head, and half transposed
        ("qwen3next", checkpoints.compressed_integers(4, 32, actorder=True)),  # fused projections that it sorts by head
        ("falcon-h1", SHUFFLED),  # multipliers that are folded into the matrices
        ("lfm2", checkpoints.compressed_fp8("channel")),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_architecture_moves_quantised_matrices_as_it_does_floats(model, format, tmp_path):
    packed, exact = quantise(tmp_path, model, format)
    tokens = list(range(40, 52))
    file = cached(packed.folder, tmp_path / "cached.gguf")
    for name in (name for name in file.tensors if re.search(r"(attn_q|qkv|ssm_out|_v_b|ffn_up\w*)\.weight", name)):
        assert file.tensors[name].type not in FLOAT_TYPES, name
    tolerance = 0.002 if model == "falcon-h1" else 2e-4  # some of its matrices become float16
    assert relative_error(outputs_of(file, tokens), outputs_of(exact, tokens)) < tolerance
    written = packed.convert().tensors
    for name, tensor in exact.tensors.items():
        assert relative_error(written[name].to_array(), tensor.to_array()) < 5e-4, name


def test_layers_and_experts_may_be_left_out(tmp_path):
    packed, exact = quantise(
        tmp_path,
        "qwen3moe",
        SHUFFLED,
        lambda name: LINEAR.fullmatch(name) and not re.search(r"0\.self|ts\.1\.up", name),
    )
    file = cached(packed.folder, packed.target)
    assert [file.tensors[f"blk.{layer}.attn_q.weight"].type.name for layer in (0, 1)] == ["F32", "INT4_G32"]
    assert relative_error(outputs_of(file, [1, 2, 3]), outputs_of(exact, [1, 2, 3])) < 2e-4


def test_only_the_scales_of_activations_are_dropped(tmp_path):
    dropped = ("a.input_global_scale", "experts.up_proj_input_scale", "self_attn.k_scale", "self_attn.v_proj.v_bias")
    kept = ["altup.correct_output_scale", "attn.q_bias"]
    extra = dict.fromkeys([*dropped, *kept], Stored("F32", noise(1)))
    write_matrix(tmp_path, checkpoints.fp8(None), noise(8, 64), lambda tensors: tensors.update(extra))
    assert list(read_weights(tmp_path)) == ["a.weight", *kept]


@pytest.mark.parametrize("device", ["reference", pytest.param("cpu", marks=pytest.mark.peers)])
def test_an_adapter_sees_the_true_columns(device, tmp_path):
    packed, _ = quantise(tmp_path, "llama", SHUFFLED)
    logits = []
    for folder, each in ((packed.folder, device), (tmp_path / "floats/checkpoint", "reference")):
        with Engine(folder, device=each, threads=1) as engine:
            logits.append(engine.logits(list(range(40, 52)), lora=fixture_path("lora/peft")))
    assert relative_error(*logits) < (0.03 if device == "cpu" else 2e-4)


def test_the_zero_biases_of_old_gptq_checkpoints_are_dropped(tmp_path):
    write_matrix(tmp_path, SHUFFLED, noise(8, 64), lambda ts: ts.update({"a.bias": Stored("F16", np.zeros(8, "f2"))}))
    assert list(read_weights(tmp_path)) == ["a.weight"]


def test_a_stack_of_fp8_experts_has_scales_for_each(tmp_path):
    format = checkpoints.fp8((32, 64))
    parts, values = zip(*(format.pack(matrix) for matrix in noise(3, 96, 160)), strict=True)
    write_matrix(tmp_path, format, noise(8, 64))
    stacks = {end: Stored(kind, np.stack([part[end].array for part in parts])) for end, (kind, _) in parts[0].items()}
    write_safetensors(
        tmp_path / WEIGHTS, {"up_proj" + end.replace(".weight", "").replace(".", "_"): stacks[end] for end in stacks}
    )
    (stack,) = read_weights(tmp_path).values()
    np.testing.assert_array_equal(stack.to_array(), values)
    transposed = stack.transpose()
    assert {matrix.type.name for matrix in transposed} == {"FP8_G32"}
    np.testing.assert_array_equal([matrix.to_array().T for matrix in transposed], values)


@pytest.mark.parametrize(
    ("format", "file", "settings"),
    [
        (checkpoints.nvfp4("modelopt"), "hf_quant_config.json", {"quantization": {"quant_algo": "NVFP4"}}),
        (SHUFFLED, "quantize_config.json", {"bits": 4, "group_size": 32}),
    ],
    ids=["modelopt", "gptq"],
)
def test_settings_may_be_in_a_file_of_their_own(format, file, settings, tmp_path):
    packed, exact = quantise(tmp_path, "llama", format)
    packed.configure()
    packed.write(file, settings)
    with Engine(packed.folder, device="reference", cache_dir=tmp_path / "cache") as engine:
        assert relative_error(engine.logits([1, 2, 3]), outputs_of(exact, [1, 2, 3])) < 2e-4


def compressed(**weights):
    return {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "config_groups": {"g": {"weights": weights}},
    }


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"quant_method": "bitsandbytes"}, "quantised by bitsandbytes"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "e5m2"),
        ({"quant_method": "fp8", "weight_block_size": [16, 16]}, "weight_block_size"),
        ({"quant_method": "gptq", "bits": 4, "checkpoint_format": "marlin"}, "marlin"),
        ({"quant_method": "gptq", "bits": 4, "group_size": 8}, "group_size = 8"),
        ({"quant_method": "awq", "bits": 4, "version": "GEMV"}, "gemv"),
        ({"quant_method": "modelopt", "quant_algo": "W4A16_AWQ"}, "W4A16_AWQ"),
        (compressed(num_bits=4) | {"format": "marlin-24"}, "marlin-24"),
        (compressed(num_bits=4) | {"transform_config": {"config_groups": {}}}, "transform_config"),
        (compressed(num_bits=4) | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        (compressed(num_bits=6, type="float"), "num_bits = 6"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_another_variant_is_refused_by_name_without_its_weights(settings, named, tmp_path):
    checkpoint = Checkpoint(tmp_path)
    (checkpoint.folder / WEIGHTS).unlink()
    checkpoint.configure(quantization_config=settings)
    with pytest.raises(ModelError, match=f"{named}.* is not supported"):
        check_checkpoint(checkpoint.folder)


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_missing_or_misshapen_part_gives_a_tensor_or_a_model_error(variant, tmp_path):
    format = VARIANTS[variant][0]
    weights = noise(32, 192)

    def changes(array):
        flat = array.ravel()
        return None, flat[:0], flat[:1], flat, array.T, flat[None, None], np.tile(flat, 3)[:, None], np.tile(array, 2)

    for ending, (kind, array) in format.pack(weights)[0].items():
        for changed in changes(array):

            def change(tensors, name=f"a{ending}", kind=kind, changed=changed):
                tensors[name] = Stored(kind, changed)
                if changed is None:
                    del tensors[name]

            write_matrix(tmp_path, format, weights, change)
            try:
                for tensor in read_weights(tmp_path).values():
                    assert not tensor.nbytes or tensor.to_array().shape == tensor.shape
            except ModelError as error:
                assert str(tmp_path) in str(error)


def test_a_gguf_file_of_fp8_has_its_factors_beside_its_matrices(tmp_path):
    """As llama.cpp's converter writes a checkpoint with a scale for each tensor."""
    file = tiny("mixtral")
    stored = dict(file.tensors)
    values = {}
    for name in (name for name in file.tensors if re.search(r"(attn_.|_exps)\.weight", name)):
        shape = file.tensors[name].shape
        packed = [checkpoints.fp8(None).pack(each) for each in file.tensors[name].to_array().reshape(-1, *shape[-2:])]
        values[name] = np.reshape([exact for _, exact in packed], shape)
        stored[name] = Tensor(name, TensorType.F8_E4M3, shape, np.ravel([part[".weight"].array for part, _ in packed]))
        factors = np.array([part[".weight_scale_inv"].array for part, _ in packed], np.uint32) << 16
        for ending in ("scale", "input_scale"):
            stored[name.replace("weight", ending)] = Tensor.from_array("", factors.view(np.float32))
    plans = {name: Planned.of(tensor) for name, tensor in stored.items()}
    write_planned(tmp_path / "fp8.gguf", file.metadata, plans, None, None)
    convert(tmp_path / "fp8.gguf", tmp_path / "copy.gguf")
    expected = outputs_of(edited(file, tensors=values), [1, 2, 3])
    for name in ("fp8.gguf", "copy.gguf"):
        assert read_gguf(tmp_path / name).tensors["blk.0.attn_q.weight"].type == TensorType.F8_E4M3
        assert relative_error(outputs_of(read_gguf(tmp_path / name), [1, 2, 3]), expected) < 2e-4


@pytest.mark.peers
@pytest.mark.parametrize("preset", ["W4A16_ASYM", "W8A16", "W8A8", "FP8", "FP8_DYNAMIC", "FP8_BLOCK", "MXFP4", "MXFP8"])
def test_what_compressed_tensors_packs_has_the_values_that_it_unpacks(preset, tmp_path):
    import torch
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
    from compressed_tensors.quantization.utils import calculate_qparams
    from safetensors.torch import save_file

    torch.manual_seed(0)
    model = torch.nn.ModuleDict({"a": torch.nn.Linear(256, 160, bias=False)})
    apply_quantization_config(model, QuantizationConfig(config_groups={preset: ["Linear"]}))
    layer = model["a"]
    peaks = layer.weight.abs().max() * (0.5 + torch.rand(layer.weight_scale.shape))
    scales, zero_points = calculate_qparams(-peaks * torch.rand(peaks.shape), peaks, layer.quantization_scheme.weights)
    layer.weight_scale.data = scales
    layer.weight_zero_point.data = zero_points
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    save_file(model.state_dict(), tmp_path / WEIGHTS)
    (tmp_path / "config.json").write_text("{}")
    compressor.update_config(tmp_path)
    compressor.decompress_model(model)
    (matrix,) = read_weights(tmp_path).values()
    assert matrix.type not in FLOAT_TYPES
    np.testing.assert_allclose(matrix.to_array(), layer.weight.detach().float(), rtol=2e-5)


@pytest.mark.parametrize("model", ["qwen3moe", "mixtral", "mamba2"])
def test_mlx_stacks_experts_and_turns_convolutions(model, tmp_path):
    packed, exact = quantise(tmp_path, model, checkpoints.mlx(4, 32), lambda name: "conv" not in name)
    parts = {"w1": "gate_proj", "w2": "down_proj", "w3": "up_proj"}
    tensors = {}
    stacks = {}
    for name, entry in read_entries(packed.folder).items():
        array = entry.read().reshape(entry.shape)
        if expert := re.fullmatch(r"(.+)\.experts\.\d\.(\w+)(\.\w+)", name):
            stack = f"{expert[1]}.switch_mlp.{parts.get(expert[2], expert[2])}{expert[3]}"
            stacks.setdefault(stack, []).append(array)
            tensors[stack] = Stored(entry.kind, np.stack(stacks[stack]))
        else:
            tensors[name] = Stored(entry.kind, array.mT if array.ndim == 3 else array)
    (packed.folder / WEIGHTS).unlink()
    write_safetensors(packed.folder / WEIGHTS, tensors)
    logits = outputs_of(cached(packed.folder, packed.target), [1, 2, 3])
    assert relative_error(logits, outputs_of(exact, [1, 2, 3])) < 2e-4


def test_mlx_of_a_model_whose_layout_is_unknown_is_refused(tmp_path):
    checkpoint = Checkpoint(tmp_path, "gpt2")
    checkpoint.configure(**checkpoints.mlx(4, 64).settings)
    with pytest.raises(ModelError, match="MLX's form of a gpt2 model is not supported"):
        check_checkpoint(checkpoint.folder)


def test_ministral_3_has_fp8_for_its_text_beside_a_tower_of_floats(tmp_path):
    packed, exact = quantise(tmp_path, "llama", checkpoints.fp8(None))
    tensors = {
        f"language_model.{name}": Stored(entry.kind, entry.read().reshape(() if entry.shape == (1,) else entry.shape))
        for name, entry in read_entries(packed.folder).items()
    }
    (packed.folder / WEIGHTS).unlink()
    write_safetensors(packed.folder / WEIGHTS, tensors | {"vision_tower.ln_pre.weight": Stored("F32", noise(8))})
    text = packed.config | {"model_type": "ministral3"}
    packed.write("config.json", {"model_type": "mistral3", "text_config": text, **checkpoints.fp8(None).settings})
    with Engine(packed.folder, device="reference", cache_dir=tmp_path / "cache") as engine:
        assert relative_error(engine.logits([1, 2, 3]), outputs_of(exact, [1, 2, 3])) < 2e-4


@pytest.mark.parametrize("kind", ["gptq-desc-act", "w4a16", "nvfp4"])
def test_headers_tell_that_a_quantised_model_runs(kind, hub, tmp_path, monkeypatch):
    """Their plans need the values of some small tensors too."""
    monkeypatch.setenv("OVENBIRD_MEMORY", "1G")
    folder = published(kind)[0]
    convert_checkpoint(folder, tmp_path / "model.gguf")
    hub.repositories["owner/packed"] = {path.name: path.read_bytes() for path in folder.iterdir()}
    hub.repositories["owner/converted"] = {"model.gguf": (tmp_path / "model.gguf").read_bytes()}
    for name in ("owner/packed", "owner/converted"):
        assert "runs here" in invoke("inspect", name).stdout
