"""Make the bundles of `cases.py`: python -m tests.litert.make_fixtures [NAME...]

It needs the exporter's environment (docs/mediapipe.md), with litert-lm-api. The weights are random, and the expected
results come from LiteRT-LM and transformers, so nothing here depends on Ovenbird's own reading of a bundle.
"""

import json
import lzma
import sys
import tempfile
from pathlib import Path

import litert_lm
import torch
import transformers
from litert_torch.generative.export_hf.export import export
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from tests.litert.cases import FOLDER, HEARD, IDS, PROMPTS, QUESTION, REPLY_TOKENS, SCORED, chirp, pictures

TEXT = {
    "vocab_size": 112,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 8,
    "sliding_window": 20,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "tie_word_embeddings": False,  # or a random model repeats its last token
}
VISION = {"num_hidden_layers": 1, "intermediate_size": 8, "num_attention_heads": 1, "patch_size": 4}
TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}{{ message.role }}: "
    "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
    "{% if part.type == 'image' %}MARK{% elif part.type == 'audio' %}<|audio|>{% else %}"
    "{{ part.text }}{% endif %}{% endfor %}{% endif %}{{ '\\n' }}"
    "{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
)
COMMON = {"task": "image_text_to_text", "prefill_lengths": [32], "vision_encoder_quantization_recipe": "none"}
GEMMA4 = COMMON | {"apply_gpu_composites": True, "gemma4_vision_max_soft_tokens": 70, "quantization_recipe": "none"}
OPTIONS = {
    # As Google publishes it: param_tensor, a boolean mask, a placeholder length and caches that layers share.
    "gemma4": GEMMA4 | {"cache_length": 32_000},
    "gemma4-ring": GEMMA4 | {"cache_length": 256, "sliding_window_ring_buffer_size": 96, "prefill_lengths": [96]},
    "gemma4-sound": {
        "task": "multimodal_lm",
        "export_vision_encoder": False,
        "prefill_lengths": [32],
        "cache_length": 512,
        "quantization_recipe": "dynamic_wi2c_afp32",
        "audio_encoder_quantization_recipe": "none",
    },
    "gemma3": COMMON | {"cache_length": 256, "quantization_recipe": "none"},
    # LiteRT-LM cannot open this form.
    "gemma3-sizes": COMMON | {"cache_lengths": [64, 256], "cache_length": 256, "quantization_recipe": "none"},
}


def gemma4(hears):
    text = TEXT | {
        "num_hidden_layers": 4,
        "num_kv_shared_layers": 2,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "global_head_dim": 16,
        "hidden_size_per_layer_input": 4,
        "vocab_size_per_layer_input": TEXT["vocab_size"],
        "final_logit_softcapping": None,
    }
    # The exporter takes the tower's width to be that of a patch's pixels.
    vision = VISION | {"hidden_size": 48, "head_dim": 8, "num_key_value_heads": 1, "position_embedding_size": 64}
    audio = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "subsampling_conv_channels": [128, 2]}
    config = transformers.Gemma4Config(
        text_config=text, vision_config=vision, audio_config=audio if hears else None, tie_word_embeddings=False
    )
    roles = {"boi_token": "<|image>", "eoi_token": "<image|>", "image_token": "<|image|>"}
    processor = transformers.Gemma4ImageProcessorPil(patch_size=4, max_soft_tokens=70)
    if hears:
        roles = {"boa_token": "<|audio>", "eoa_token": "<audio|>", "audio_token": "<|audio|>"}
        processor = transformers.Gemma4AudioFeatureExtractor()
    return transformers.Gemma4ForConditionalGeneration(config), processor, tokenizer(roles, "<|image|>")


def gemma3():
    text = TEXT | {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]}
    vision = VISION | {"hidden_size": 8, "image_size": 32, "vision_use_head": False}
    config = transformers.Gemma3Config(
        text_config=text, vision_config=vision, mm_tokens_per_image=16, tie_word_embeddings=False
    )
    roles = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
    processor = transformers.Gemma3ImageProcessorPil(size={"height": 32, "width": 32})
    return transformers.Gemma3ForConditionalGeneration(config), processor, tokenizer(roles, "<start_of_image>")


def tokenizer(roles, mark):
    """ASCII alone, so that a random reply has no broken characters."""
    special = ["<pad>", "<s>", "</s>", *roles.values()]
    tokens = [*special, *map(chr, range(33, 127)), "Ġ", "Ċ"]
    tokens += [f"Q{number}" for number in range(TEXT["vocab_size"] - len(tokens))]
    backend = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, []))
    backend.add_special_tokens(special)
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    backend.decoder = decoders.ByteLevel()
    return transformers.TokenizersBackend(
        tokenizer_object=backend,
        pad_token="<pad>",
        bos_token="<s>",
        eos_token="</s>",
        extra_special_tokens=roles,
        chat_template=TEMPLATE.replace("MARK", mark),
    )


def randomise(model):
    """With few distinct values, which compress well. No control token is ever the likeliest."""
    torch.manual_seed(0)
    for name, weight in model.named_parameters():
        if weight.ndim > 1:
            weight.data = torch.randint(-3, 4, weight.shape) / 8
        elif "norm" in name and name.endswith("weight"):
            weight.data += torch.randint(-1, 2, weight.shape) / 4
    model.lm_head.weight.data[:6] = 0
    return model.eval()


def litert_lm_results(name, path, folder):
    greedy = {"sampler_config": litert_lm.SamplerConfig(top_k=1), "max_output_tokens": REPLY_TOKENS}
    cpu = litert_lm.Backend.CPU()
    options = {} if "sound" in name else {"vision_backend": cpu, "max_num_tokens": 256}
    texts = []
    answers = []
    with litert_lm.Engine(str(path), cpu, cache_dir=str(folder), **options) as engine:
        for prompt in PROMPTS:
            with engine.create_session(apply_prompt_template=False, **greedy) as session:
                session.run_prefill([prompt])
                texts += session.run_decode().texts
        for picture in pictures(name) if options else ():
            picture.save(file := folder / "picture.png")
            parts = [{"type": "image", "path": str(file)}, {"type": "text", "text": QUESTION}]
            with engine.create_conversation(**greedy) as conversation:
                answers.append(conversation.send_message({"role": "user", "content": parts})["content"][0]["text"])
    return {"texts": texts, "answers": answers}


@torch.no_grad()
def transformers_results(name, model):
    """LiteRT-LM 0.20 is no reference for sound: it takes four times as many of this encoder's rows as are valid."""
    if "sound" not in name:
        return {"logits": model(torch.tensor([IDS])).logits[0, SCORED].double().round(decimals=4).tolist()}
    inputs = transformers.Gemma4AudioFeatureExtractor()([chirp()], return_tensors="pt")
    heard = model.model.get_audio_features(inputs["input_features"], inputs["input_features_mask"], return_dict=True)
    rows = heard.pooler_output[heard.attention_mask]
    return {"rows": len(rows), "features": rows[HEARD].double().round(decimals=4).tolist()}


def make(name, folder):
    model, *others = gemma3() if name.startswith("gemma3") else gemma4(hears="sound" in name)
    for part in (randomise(model), *others):
        part.save_pretrained(folder / "checkpoint")
    results = transformers_results(name, model)
    export(model=str(folder / "checkpoint"), output_dir=str(folder), **OPTIONS[name])
    path = folder / "model.litertlm"
    (FOLDER / f"{name}.litertlm.xz").write_bytes(lzma.compress(path.read_bytes(), preset=9 | lzma.PRESET_EXTREME))
    if "cache_lengths" not in OPTIONS[name]:
        results = litert_lm_results(name, path, folder) | results
        (FOLDER / f"{name}.json").write_text(json.dumps(results) + "\n", "utf-8")


if __name__ == "__main__":
    for name in sys.argv[1:] or OPTIONS:
        with tempfile.TemporaryDirectory() as folder:
            make(name, Path(folder))
