"""The towers that Ollama's own converter leaves inside a model's file, respelled as an `mmproj` file has them."""

import re
from dataclasses import replace
from typing import Any

from ovenbird.formats.fields import Fields
from ovenbird.formats.model_file import ModelFile
from ovenbird.formats.tensor import Tensor

_QWEN = "qwen3vl_merger"
_QWEN25 = "qwen2.5vl_merger"
_KINDS = {
    "gemma3": "gemma3",
    "gemma4": "gemma4v",
    "mistral3": "pixtral",
    **dict.fromkeys(("qwen25vl", "qwen2vl"), _QWEN25),  # before it is respelled, and after
    **dict.fromkeys(("qwen35", "qwen35moe", "qwen3vl", "qwen3vlmoe"), _QWEN),
}
_RENAMES = {
    r"^v\.patch_embed(ding)?\.": "v.patch_embd.",
    r"^v\.(position_embedding|pos_embed)\.": "v.position_embd.",
    r"^v\.(post_layernorm|merger\.norm)\.": "v.post_ln.",
    r"^v\.merger\.linear_fc1\.": "mm.0.",
    r"^v\.merger\.linear_fc2\.": "mm.2.",
    r"^mm\.mm_": "mm.",
    r"\.(layer_)?norm([12])\.": r".ln\2.",
    r"\.attn_output\.": ".attn_out.",
    r"\.mlp\.(linear_)?fc1\.": ".ffn_up.",
    r"\.mlp\.(linear_)?fc2\.": ".ffn_down.",
    r"\.linear_fc": ".fc",
    # Qwen2.5-VL
    r"^v\.patch_embd_0\.weight": "v.patch_embd.weight",
    r"^v\.patch_embd_1\.weight": "v.patch_embd.weight.1",
    r"^v\.merger\.ln_q\.": "v.post_ln.",
    r"^v\.merger\.mlp\.": "mm.",
    # Mistral 3
    r"^v\.patch_conv\.": "v.patch_embd.",
    r"^v\.encoder_norm\.": "v.pre_ln.",
    r"\.attn_norm\.": ".ln1.",
    r"\.ffn_norm\.": ".ln2.",
    r"^mm\.linear_": "mm.",
    r"^mm\.norm\.": "mm.input_norm.",
    r"\.merging_layer\.": ".",
}
_AUDIO_RENAMES = {  # applied in this order, since some take another's name
    r"^a\.pre_encode\.out\.": "a.input_projection.",
    r"^mm\.a\.fc\.": "a.pre_encode.out.",
    r"\.ln1\.": ".attn_pre_norm.",
    r"\.ln2\.": ".attn_post_norm.",
    r"\.layer_pre_norm\.": ".ln2.",
    r"\.linear_pos\.": ".attn_k_rel.",
}
_DEEP_MERGER = re.compile(r"^v\.deepstack_merger\.(\d{1,4})\.")


def has_tower(file: ModelFile) -> bool:
    known = str(file.metadata.get("general.architecture")) in _KINDS
    return known and any(name.startswith("v.blk.") for name in file.tensors)


def tower_within(file: ModelFile) -> ModelFile:
    architecture = file.metadata["general.architecture"]
    kind = _KINDS[architecture]
    vision = Fields(file.path, file.metadata, f"{architecture}.vision.")
    deep_layers = vision.counts("deepstack_visual_indexes")
    settings: dict[str, Any] = {
        "attention.layer_norm_epsilon": 1e-6,
        "projection_dim": file.metadata.get(f"{architecture}.embedding_length"),
        "image_mean": [0.0 if kind == "gemma4v" else 0.5] * 3,
        "image_std": [1.0 if kind == "gemma4v" else 0.5] * 3,
        "is_deepstack_layers": [layer in deep_layers for layer in range(vision.count("block_count", most=1024))],
        **dict(vision.items()),
    }
    if kind in ("pixtral", _QWEN25):
        settings |= _of_clip_like_tower(file, vision)
    metadata = {"general.architecture": "clip", "clip.has_vision_encoder": True, "clip.projector_type": kind}
    metadata |= {f"clip.vision.{key}": value for key, value in settings.items()}
    own = {name: tensor for name, tensor in file.tensors.items() if name.startswith(("v.", "mm."))}
    own.pop("v.clamp_data", None)  # a second copy of the bounds that each of Gemma 4's matrices has beside it
    tensors = {_renamed(name, deep_layers): tensor for name, tensor in own.items()}
    if kind == _QWEN:
        tensors |= _frames(tensors, vision)
    if "gemma4.audio.block_count" in file.metadata:
        audio = dict(Fields(file.path, file.metadata, "gemma4.audio.").items())
        audio |= {"projector_type": "gemma4a", "projection_dim": settings["projection_dim"]}
        metadata |= {"clip.has_audio_encoder": True} | {f"clip.audio.{key}": value for key, value in audio.items()}
        heard = {name: tensor for name, tensor in file.tensors.items() if name.startswith(("a.", "mm.a."))}
        tensors = {name: tensor for name, tensor in tensors.items() if name not in heard}
        tensors |= {_substituted(name, _AUDIO_RENAMES): tensor for name, tensor in heard.items()}
    return replace(file, metadata=metadata, tensors=tensors)


def _of_clip_like_tower(file: ModelFile, vision: Fields) -> dict[str, Any]:
    """What Pixtral's and Qwen2.5-VL's keys leave out, or spell otherwise."""
    from ovenbird.models.towers.conversion import CLIP_STATISTICS

    if global_layers := vision.counts("fullatt_block_indexes"):
        layers = range(vision.count("block_count", most=1024))
        return CLIP_STATISTICS | {"is_global_layers": [layer in global_layers for layer in layers]}
    merge = file.metadata.get("mistral3.spatial_merge_size", 2)
    return CLIP_STATISTICS | {"spatial_merge_size": merge, "rope.interleaved": False}


def _renamed(name: str, deep_layers: list[int]) -> str:
    if (merger := _DEEP_MERGER.match(name)) and int(merger[1]) < len(deep_layers):
        name = f"v.deepstack.{deep_layers[int(merger[1])]}.{name[merger.end() :]}"
    return _substituted(name, _RENAMES)


def _substituted(name: str, renames: dict[str, str]) -> str:
    for pattern, usual in renames.items():
        name = re.sub(pattern, usual, name)
    return name


def _frames(tensors: dict[str, Tensor], vision: Fields) -> dict[str, Tensor]:
    """Qwen's kernels for two frames are one tensor here, [width * 3, 2, patch, patch]."""
    name = "v.patch_embd.weight"
    patch = vision.count("patch_size")
    width = vision.count("embedding_length")
    if name not in tensors or tensors[name].shape != (width * 3, 2, patch, patch):
        raise vision.damaged("the tensor v.patch_embed.weight is missing, or has another shape than its sizes imply")
    kernels = tensors[name].to_array().reshape(width, 3, 2, patch, patch)
    return {each: Tensor.from_array(each, kernels[:, :, frame]) for frame, each in enumerate((name, f"{name}.1"))}
