"""A Whisper checkpoint with random weights, 128 mel bins and a window of two seconds."""

import json

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, models, pre_tokenizers

from ovenbird.speech.languages import LANGUAGES
from ovenbird.vocabulary.spelling import spell_bytes

WIDTH, INNER, BINS, POSITIONS, CONTEXT = 64, 96, 128, 100, 32
NAMED = [
    *("endoftext", "startoftranscript", *list(LANGUAGES)[:99]),
    *("translate", "transcribe", "startoflm", "startofprev", "nospeech", "notimestamps"),
]
VOCABULARY = 256 + len(NAMED) + 1501


def write_toy(folder):
    folder.mkdir(exist_ok=True)
    config = {"model_type": "whisper", "vocab_size": VOCABULARY, "num_mel_bins": BINS, "d_model": WIDTH}
    config |= {"max_source_positions": POSITIONS, "max_target_positions": CONTEXT, "pad_token_id": 256}
    for half, layers, heads in (("encoder", 2, 2), ("decoder", 1, 4)):
        config |= {f"{half}_layers": layers, f"{half}_attention_heads": heads, f"{half}_ffn_dim": INNER}
    (folder / "config.json").write_text(json.dumps(config))
    tokenizer = Tokenizer(models.BPE({spell_bytes(bytes([byte])): byte for byte in range(256)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.add_special_tokens([f"<|{name}|>" for name in NAMED])
    tokenizer.save(str(folder / "tokenizer.json"))
    random = np.random.default_rng(0)
    weights = {f"model.{name}": random.standard_normal(shape, np.float32) / 8 for name, shape in _shapes(config)}
    save_file({name: w + ("norm.weight" in name) for name, w in weights.items()}, folder / "model.safetensors")
    return folder


def _shapes(config):
    yield "encoder.embed_positions.weight", (POSITIONS, WIDTH)
    yield "decoder.embed_positions.weight", (CONTEXT, WIDTH)
    yield "decoder.embed_tokens.weight", (VOCABULARY, WIDTH)
    parts = {"encoder.conv1": (WIDTH, BINS, 3), "encoder.conv2": (WIDTH, WIDTH, 3)}
    for half, attentions in (("encoder", ["self_attn"]), ("decoder", ["self_attn", "encoder_attn"])):
        parts[f"{half}.layer_norm"] = (WIDTH,)
        for layer in (f"{half}.layers.{index}" for index in range(config[f"{half}_layers"])):
            parts |= {f"{layer}.fc1": (INNER, WIDTH), f"{layer}.fc2": (WIDTH, INNER)}
            parts |= {f"{layer}.{name}_layer_norm": (WIDTH,) for name in (*attentions, "final")}
            parts |= {f"{layer}.{name}.{x}_proj": (WIDTH, WIDTH) for name in attentions for x in ("q", "k", "v", "out")}
    for name, shape in parts.items():
        yield f"{name}.weight", shape
        if not name.endswith("k_proj"):
            yield f"{name}.bias", shape[:1]
