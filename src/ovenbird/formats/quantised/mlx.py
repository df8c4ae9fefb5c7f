"""MLX: a stream of codes for each row, with a scale and a bias for each group.

    weight            uint32 [out, in * bits / 32]
    scales, biases    [out, groups]. In the modes with floats for codes, the scales are bytes and there are no biases

MLX also renames and rearranges some models' tensors, which is undone here.
"""

import re
from functools import partial

import numpy as np

from ovenbird.formats.checkpoint import FLOAT_KINDS, Entries, Entry
from ovenbird.formats.fields import Fields
from ovenbird.formats.grouped import Family
from ovenbird.formats.quantised.matrices import ADVICE, Codes, Scheme, fp4_matrix, grouped_matrix, read_bits, unpack
from ovenbird.formats.tensor import Tensor

_MODES = ("affine", "mxfp4", "nvfp4", "mxfp8")
_GROUPS = (32, 64, 128)
# The model types whose tensors are known to mean in MLX what they do in transformers, once the rest of this is done.
_MODEL_TYPES = (
    "cohere2", "deepseek_v2", "exaone4", "gemma", "gemma2", "gemma3", "gemma3_text", "gemma4", "gemma4_text", "glm4",
    "glm4_moe", "granite", "hunyuan_v1_dense", "lfm2", "lfm2_moe", "llama", "mamba2", "ministral3", "mistral",
    "mistral3", "mixtral", "nemotron_h", "olmo2", "olmo3", "phi", "phi3", "qwen2", "qwen2_moe", "qwen3", "qwen3_5",
    "qwen3_5_moe", "qwen3_moe", "qwen3_next", "qwen3_vl", "smollm3", "starcoder2",
)  # fmt: skip
_RAISED_NORMS = re.compile(r".*(input_layernorm|post_attention_layernorm|model\.norm|q_norm|k_norm)\.weight")
_HAVE_RAISED_NORMS = ("qwen3_5", "qwen3_5_moe", "qwen3_next")  # MLX has added the 1 that transformers leaves out
_CONVOLUTION = re.compile(r".*\.layers\.\d+\.\w+\.conv(1d)?\.weight")
_STACK = re.compile(r"\.(switch_mlp|experts\.switch_glu)\.")
_NUMBERED = {"gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"}
_RENAMED = {"mixtral": _NUMBERED, "lfm2_moe": _NUMBERED, "nemotron_h": {"fc1": "up_proj", "fc2": "down_proj"}}
_TOWERS = re.compile(r"(model\.)?(vision|visual|audio|embed_vision|embed_audio|multi_modal)")


def mlx(config: Fields) -> Scheme:
    model_type = config.values.get("model_type")
    if model_type not in _MODEL_TYPES:
        raise config.unsupported(f"MLX's form of a {model_type!s:.40} model", ADVICE)
    settings = config.section("quantization")
    own = [settings.section(module) for module, value in settings.items() if isinstance(value, dict)]
    for each in (settings, *own):
        is_affine = each.choice("mode", _MODES, "affine") == "affine"
        if "bits" in each:
            read_bits(each, "bits")
        if is_affine and each.count("group_size", 64) not in _GROUPS:
            raise each.unsupported(f"{each.prefix}group_size = {each.count('group_size')}", ADVICE)
    return partial(_take_all, settings, model_type)


def _take_all(settings: Fields, model_type: str, entries: Entries) -> dict[str, Tensor]:
    for name in list(filter(_TOWERS.match, entries)):  # their kernels' axes are in another order
        del entries[name]
    tensors = {}
    for module in entries.stems(".scales"):
        parts = [entries.take(f"{module}.weight"), entries.take(f"{module}.scales")]
        parts += [entries.take(f"{module}.biases")] if parts[1].kind != "U8" else []
        own = settings.section(module) if isinstance(settings.values.get(settings.prefix + module), dict) else settings
        if _STACK.search(module):
            experts = [part.expect((part.kind,), parts[0].shape[0], None, None).matrices() for part in parts]
            for number, expert in enumerate(zip(*experts, strict=True)):
                tensors[_weight_name(module, model_type, number)] = _matrix(own, *expert)
        else:
            tensors[_weight_name(module, model_type)] = _matrix(own, *parts)
    for module in entries.stems(".weight"):
        entry = entries.take(f"{module}.weight")  # one that was left as it was
        for number, matrix in enumerate(entry.matrices() if _STACK.search(module) else [entry]):
            entries[_weight_name(module, model_type, number)] = matrix
    for name, entry in list(entries.items()):
        if _CONVOLUTION.fullmatch(name):  # [channels, taps, 1]
            entries[name] = entry._replace(shape=(entry.shape[0], *entry.shape[:0:-1]))
        elif model_type in _HAVE_RAISED_NORMS and _RAISED_NORMS.fullmatch(name):
            tensors[name] = Tensor.from_array(name, entries.take(name).floats().ravel() - 1)
    return tensors


def _weight_name(module: str, model_type: str, expert: int = 0) -> str:
    """As transformers has it, for a module or for one expert of a stack."""
    *owners, part = _STACK.sub(f".experts.{expert}.", module).split(".")
    return ".".join([*owners, _RENAMED.get(model_type, {}).get(part, part), "weight"])


def _matrix(settings: Fields, weights: Entry, scales: Entry, biases: Entry | None = None) -> Tensor:
    rows, length = weights.expect(("U32",), None, None).shape
    groups = scales.expect((*FLOAT_KINDS, "U8"), rows, None).shape[1]
    if biases is None and settings.count("bits", 4) == 4:
        return fp4_matrix(weights, scales)
    group = settings.count("group_size", 64) if biases else 32
    bits, rest = divmod(32 * length, groups * group)
    if rest or not 0 < bits <= 8 or (biases is None and bits != 8):
        raise weights.damaged(f"does not hold {groups} groups of {group} weights in each row")
    family: Family = "FP8"
    if biases:
        biases.expect((scales.kind,), rows, groups)
        family = "AFFINE_BF16" if scales.kind == "BF16" else "AFFINE_F16"

    def read(chosen: slice) -> Codes:
        codes = unpack(weights.read(chosen), bits)
        if biases is None:
            return Codes(codes, scales.floats(chosen).view(np.uint32))
        pairs = np.stack([scales.read(chosen), biases.read(chosen)], axis=-1)
        return Codes(codes, (pairs.astype(np.float16) if scales.kind == "F32" else pairs).view(np.uint32)[..., 0])

    return grouped_matrix(weights, (rows, groups * group), family, bits, group, lambda: read)
