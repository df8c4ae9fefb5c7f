"""GGUF files from Ollama's own converter, respelled as llama.cpp's converter would have written them.

The differences are those that Ollama itself repairs as it loads a file (`llama/compat` in its source). A file is
known by its content, since people copy them out of the store. No tensor's data is touched.
"""

import base64
import binascii
import math
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from ovenbird.formats.fields import Fields
from ovenbird.formats.gguf_header import Strings
from ovenbird.formats.model_file import ModelFile
from ovenbird.models.layers.rope import yarn_magnitude
from ovenbird.vocabulary.special_tokens import TokenType

_ARCHITECTURE = "general.architecture"
_TOKENIZER = "tokenizer.ggml."
_GEMMAS = ("gemma", "gemma2", "gemma3", "gemma3n", "gemma4", "gemma-embedding")

# The converter writes "default" for any pre-tokenizer that it does not know. A token at its id shows the family.
_FAMILY_BY_TOKEN = (
    (128009, "<|eot_id|>", "llama-bpe"),
    (3, "[INST]", "tekken"),
    (100265, "<|im_end|>", "dbrx"),
    (200008, "<|eot|>", "llama4"),
    (151644, "<|im_start|>", "qwen2"),
    (200002, "<|return|>", "gpt-4o"),
)
_FAMILY_BY_ARCHITECTURE = {"mistral3": "tekken", "gpt-oss": "gpt-4o", "lfm2": "lfm2", "lfm2moe": "lfm2"}


class _Edit:
    """A file's metadata and tensors while they are respelled. Keys are given without the architecture's name."""

    def __init__(self, file: ModelFile) -> None:
        self.path = file.path
        self.metadata = dict(file.metadata)
        self.tensors = dict(file.tensors)

    @property
    def architecture(self) -> str:
        return str(self.metadata.get(_ARCHITECTURE))

    @property
    def fields(self) -> Fields:
        return Fields(self.path, self.metadata, f"{self.architecture}.")

    def become(self, architecture: str) -> None:
        prefix = f"{self.architecture}."
        self.metadata = {
            f"{architecture}.{key.removeprefix(prefix)}" if key.startswith(prefix) else key: value
            for key, value in self.metadata.items()
        }
        self.metadata[_ARCHITECTURE] = architecture

    def set(self, key: str, value: Any) -> None:
        self.metadata[f"{self.architecture}.{key}"] = value

    def assume(self, key: str, value: Any) -> None:
        self.metadata.setdefault(f"{self.architecture}.{key}", value)

    def copy(self, key: str, usual: str) -> None:
        if key in self.fields:
            self.assume(usual, self.metadata[f"{self.architecture}.{key}"])

    def rename(self, pattern: str, usual: str) -> None:
        """Rename the tensors in which the regular expression is found, unless the new name is taken."""
        for name in list(self.tensors):
            if (renamed := re.sub(pattern, usual, name)) not in self.tensors:
                self.tensors[renamed] = replace(self.tensors.pop(name), name=renamed)


def respell(file: ModelFile) -> ModelFile:
    """A file from llama.cpp's converter comes back with the same meaning."""
    edit = _Edit(file)
    if repair := _REPAIRS.get(edit.architecture):
        repair(edit)
    _repair_tokenizer(edit)
    return replace(file, metadata=edit.metadata, tensors=edit.tensors)


def _drop_tokens_without_embeddings(edit: _Edit) -> None:
    types = edit.metadata.get(_TOKENIZER + "token_type")
    table = edit.tensors.get("token_embd.weight")
    if table and isinstance(types, np.ndarray) and len(types) > table.rows:
        edit.metadata[_TOKENIZER + "token_type"] = np.where(np.arange(len(types)) < table.rows, types, TokenType.UNUSED)


def _gemma3(edit: _Edit) -> None:
    _drop_tokens_without_embeddings(edit)  # the image's
    if "dense.0.weight" in edit.tensors:
        _embedding_gemma(edit)
    elif "rope.local.freq_base" in edit.fields:
        edit.copy("rope.local.freq_base", "rope.freq_base_swa")
        edit.copy("rope.scaling.beta_fast", "rope.scaling.yarn_beta_fast")
        edit.copy("rope.scaling.beta_slow", "rope.scaling.yarn_beta_slow")
        if edit.fields.count("context_length", 1) >= 131072:  # 4B and larger
            edit.assume("rope.scaling.factor", 8.0)


def _embedding_gemma(edit: _Edit) -> None:
    edit.become("gemma-embedding")
    edit.set("attention.causal", False)
    edit.copy("rope.local.freq_base", "rope.freq_base_swa")
    edit.assume("rope.freq_base", 1e6)
    edit.rename(r"^dense\.0\.", "dense_2.")
    edit.rename(r"^dense\.1\.", "dense_3.")
    edit.rename(r"^norm\.", "output_norm.")


def _gemma3n(edit: _Edit) -> None:
    """The tokens for pictures and sound have no per-layer embeddings."""
    table = edit.tensors.get("token_embd.weight")
    per_layer = edit.tensors.get("per_layer_token_embd.weight")
    if table and per_layer and 0 < per_layer.rows < table.rows:
        edit.tensors[table.name] = replace(table.slice_rows(0, per_layer.rows), name=table.name)
        edit.set("vocab_size", per_layer.rows)
        _drop_tokens_without_embeddings(edit)
    edit.copy("head_dim", "attention.key_length")
    edit.copy("rope.freq_base_local", "rope.freq_base_swa")


def _gemma4(edit: _Edit) -> None:
    edit.rename(r"\.ffn_gate_inp\.per_expert_scale$", ".ffn_down_exps.scale")


def _gpt_oss(edit: _Edit) -> None:
    if "blk.0.ffn_gate_up_exps.weight" in edit.tensors:  # with the rows of the two interleaved
        raise edit.fields.unsupported("Ollama's first layout of gpt-oss", "pull the model again")
    edit.become("gpt-oss")
    edit.assume("rope.scaling.type", "yarn")
    edit.metadata[_TOKENIZER + "pre"] = "gpt-4o"
    if (gate := edit.tensors.get("blk.0.ffn_gate_exps.weight")) and len(gate.shape) == 3:
        edit.assume("expert_feed_forward_length", gate.shape[1])
    edit.rename(r"\.attn_out\.", ".attn_output.")
    edit.rename(r"\.attn_sinks$", ".attn_sinks.weight")
    edit.rename(r"\.ffn_norm\.", ".post_attention_norm.")


def _glm(edit: _Edit) -> None:
    """Ollama gives the sizes of a head as `key_length`, where llama.cpp gives those of the latent."""
    edit.become("deepseek2")
    head_size = edit.fields.count("attention.key_length")
    latent = edit.fields.count("attention.kv_lora_rank")
    edit.set("attention.key_length_mla", head_size)
    edit.set("attention.value_length_mla", edit.fields.count("attention.value_length", head_size))
    edit.set("attention.key_length", latent + edit.fields.count("rope.dimension_count"))
    edit.set("attention.value_length", latent)
    edit.set("attention.head_count_kv", 1)
    edit.assume("expert_gating_func", 2)
    edit.metadata[_TOKENIZER + "pre"] = "glm4"


def _nemotron(edit: _Edit) -> None:
    edit.become("nemotron_h_moe" if edit.fields.count("expert_count", 0, least=0) else "nemotron_h")
    edit.rename(r"\.ffn_latent_in\.", ".ffn_latent_down.")
    edit.rename(r"\.ffn_latent_out\.", ".ffn_latent_up.")
    for name, tensor in edit.tensors.items():
        if name.endswith(".ffn_latent_down.weight"):
            edit.assume("moe_latent_size", tensor.shape[0])


def _llama4(edit: _Edit) -> None:
    edit.copy("attention.chunk_size", "attention.sliding_window")


def _olmo(edit: _Edit) -> None:
    """Ollama gives YaRN's whole magnitude under the key for a further factor."""
    edit.become("olmo2")
    usual = yarn_magnitude(edit.fields.number("rope.scaling.factor", 1, least=0))
    if math.isclose(edit.fields.number("rope.scaling.attn_factor", 1), usual, rel_tol=1e-4):
        edit.set("rope.scaling.attn_factor", 1.0)


def _qwen25vl(edit: _Edit) -> None:
    edit.become("qwen2vl")
    if sections := edit.fields.counts("rope.mrope_section"):
        edit.assume("rope.dimension_sections", np.array([*sections[:3], 0], np.int32))


def _qwen35(edit: _Edit) -> None:
    sections = edit.metadata.get(f"{edit.architecture}.rope.dimension_sections")
    if isinstance(sections, np.ndarray) and len(sections) == 3:
        edit.set("rope.dimension_sections", np.append(sections, 0))


def _qwen3vl(edit: _Edit) -> None:
    edit.assume("rope.dimension_sections", np.array([24, 20, 20, 0], np.int32))


_REPAIRS: Mapping[str, Callable[[_Edit], None]] = {
    "gemma3": _gemma3,
    "gemma3n": _gemma3n,
    "gemma4": _gemma4,
    "gptoss": _gpt_oss,
    "glm4moelite": _glm,
    "llama4": _llama4,
    "nemotron_h_moe": _nemotron,
    "nemotron_h_omni": _nemotron,
    "olmo2": _olmo,
    "olmo3": _olmo,
    "qwen25vl": _qwen25vl,
    "qwen35": _qwen35,
    "qwen35moe": _qwen35,
    "qwen3vl": _qwen3vl,
    "qwen3vlmoe": _qwen3vl,
}


def _repair_tokenizer(edit: _Edit) -> None:
    metadata = edit.metadata
    kind = str(metadata.get(_TOKENIZER + "model"))
    pre = str(metadata.get(_TOKENIZER + "pre", ""))
    if kind == "gpt2" and pre in ("", "default"):
        if family := _family_of(edit):
            metadata[_TOKENIZER + "pre"] = family
    elif kind == "llama" and (edit.architecture in _GEMMAS or pre == "gemma4"):
        metadata.setdefault(_TOKENIZER + "add_space_prefix", False)
        scores = metadata.get(_TOKENIZER + "scores")
        scores_are_ids = isinstance(scores, np.ndarray) and np.array_equal(scores, np.arange(len(scores)))
        if _TOKENIZER + "merges" in metadata and (pre == "gemma4" or scores_are_ids):
            metadata[_TOKENIZER + "model"] = "gemma4"
    elif kind == "t5" and isinstance(letters := metadata.get(_TOKENIZER + "precompiled_charsmap"), Strings):
        try:
            metadata[_TOKENIZER + "precompiled_charsmap"] = np.frombuffer(base64.b64decode("".join(letters)), np.uint8)
        except (binascii.Error, ValueError) as error:
            raise edit.fields.damaged(f"the field {_TOKENIZER}precompiled_charsmap is not Base64") from error


def _family_of(edit: _Edit) -> str | None:
    tokens = edit.metadata.get(_TOKENIZER + "tokens")
    if isinstance(tokens, Strings):
        for token, spelling, family in _FAMILY_BY_TOKEN:
            if token < len(tokens) and tokens[token] == spelling:
                return family
    return _FAMILY_BY_ARCHITECTURE.get(edit.architecture)
