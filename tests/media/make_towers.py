"""Makes the tiny models that see in tests/fixtures/vision. Its README says how to run this."""

import json
import sys
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image, ImageOps

from tests.fixtures.make import TOY_TOKENIZER, convert_with_llama_cpp
from tests.models.running import randomise
from tests.support import ROOT, relative_error

VISION = ROOT / "tests/fixtures/vision"
TEXT = {
    "vocab_size": 304, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2,
    "num_key_value_heads": 1, "head_dim": 16, "max_position_embeddings": 2048,
    "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2,
}  # fmt: skip
TOWER = {"hidden_size": 32, "intermediate_size": 24, "num_hidden_layers": 3, "num_attention_heads": 2, "patch_size": 7}
TEMPLATE = (
    "{% for message in messages %}{{ '<|im_start|>' + message.role + '\\n' }}"
    "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
    "{{ 'MARK' if part.type == 'image' else part.text }}{% endfor %}{% endif %}{{ '<|im_end|>\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
# The drawings are made so large that each has windows of several sizes, and so that Pixtral shrinks one of them.
DRAWINGS = {"first.png": (175, 125), "second.png": (60, 100)}


def tokenizer_with(mark, *tokens, **named):
    special = ["<|im_start|>", "<|im_end|>", *tokens, *named.values()]
    tokenizer = transformers.AutoTokenizer.from_pretrained(TOY_TOKENIZER, extra_special_tokens=named)
    tokenizer.add_tokens(special, special_tokens=True)
    tokenizer.add_tokens([f"<unused{n}>" for n in range(TEXT["vocab_size"] - len(tokenizer))], special_tokens=True)
    return tokenizer, TEMPLATE.replace("MARK", mark)


def qwen25():
    tokens = ("<|vision_start|>", "<|image_pad|>", "<|vision_end|>", "<|video_pad|>")
    tokenizer, template = tokenizer_with("".join(tokens[:3]), *tokens)
    start, image, end, video = tokenizer.convert_tokens_to_ids(list(tokens))
    config = transformers.Qwen2_5_VLConfig(
        text_config=TEXT
        | {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 3, 3]}},
        vision_config=TOWER | {"out_hidden_size": 32, "fullatt_block_indexes": [1]},
        vision_start_token_id=start,
        image_token_id=image,
        vision_end_token_id=end,
        video_token_id=video,
    )
    pictures = transformers.Qwen2VLImageProcessorPil(patch_size=7, min_pixels=3136, max_pixels=12845056)
    videos = transformers.Qwen2VLVideoProcessor()
    return config, transformers.Qwen2_5_VLProcessor(pictures, tokenizer, videos, chat_template=template)


def mistral3(merge=2):
    tokenizer, template = tokenizer_with("[IMG]", "[IMG]", "[IMG_BREAK]", "[IMG_END]")
    yarn = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 512}
    yarn |= {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.1}
    config = transformers.Mistral3Config(
        text_config=TEXT | {"model_type": "ministral3", "rope_parameters": yarn},
        vision_config=TOWER | {"model_type": "pixtral", "hidden_act": "silu", "image_size": 140},
        image_token_index=tokenizer.convert_tokens_to_ids("[IMG]"),
        tie_word_embeddings=False,
    )
    pictures = transformers.PixtralImageProcessorPil(size={"longest_edge": 140}, patch_size=7)
    processor = transformers.PixtralProcessor(pictures, tokenizer, 7, spatial_merge_size=merge, chat_template=template)
    return config, processor


def pixtral():
    """As the 12B: a LLaVA, with biases in its projector and no merging."""
    config, processor = mistral3(merge=1)
    config = transformers.LlavaConfig(
        text_config=TEXT | {"model_type": "mistral", "sliding_window": None},
        vision_config=config.vision_config.to_dict() | {"hidden_act": "gelu"},
        image_token_index=config.image_token_index,
        vision_feature_layer=-1,
        vision_feature_select_strategy="full",
    )
    return config, processor


def gemma4_unified():
    named = {"image_token": "<|image|>", "boi_token": "<|image>", "eoi_token": "<image|>"}
    named |= {"audio_token": "<|audio|>", "boa_token": "<|audio>", "eoa_token": "<audio|>"}
    tokenizer, template = tokenizer_with("<|image|>", "<|video|>", **named)
    text = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 300, "global_head_dim": 32}
    config = transformers.Gemma4UnifiedConfig(
        text_config=TEXT | text | {"attention_k_eq_v": True, "num_global_key_value_heads": 1},
        vision_config={"patch_size": 3, "mm_embed_dim": 32, "output_proj_dims": 32, "mm_posemb_size": 70},
        audio_config={"audio_embed_dim": 8},
        **{f"{part}_token_id": tokenizer.convert_tokens_to_ids(named[f"{part}_token"]) for part in ("image", "audio")},
        video_token_id=tokenizer.convert_tokens_to_ids("<|video|>"),
    )
    parts = (transformers.Gemma4UnifiedAudioFeatureExtractor(), transformers.Gemma4UnifiedImageProcessor(patch_size=3))
    videos = transformers.Gemma4UnifiedVideoProcessor()
    return config, transformers.Gemma4UnifiedProcessor(*parts, tokenizer, videos, chat_template=template)


def muse_glimmer():
    tokenizer, template = tokenizer_with("<|patch|>", "<|patch|>", "<|image_start|>", "<|image_end|>", "<|video|>")
    config = transformers.MuseGlimmerConfig(
        text_config=TEXT | {"sliding_window": 64, "qk_scale_factor": 1.0, "output_multiplier": 1.0},
        vision_config=TOWER | {"pos_emb_height": 6, "pos_emb_width": 6},
        image_token_id=tokenizer.convert_tokens_to_ids("<|patch|>"),
        video_token_id=tokenizer.convert_tokens_to_ids("<|video|>"),
        out_hidden_size=128,
        projector_hidden_size=24,
    )
    parts = (transformers.MuseGlimmerImageProcessor(patch_size=7), transformers.MuseGlimmerVideoProcessor())
    return config, transformers.MuseGlimmerProcessor(*parts, tokenizer, chat_template=template)


KINDS = {"qwen25vl": qwen25, "mistral3": mistral3, "gemma4-unified": gemma4_unified, "muse-glimmer": muse_glimmer}
KINDS["pixtral"] = pixtral


def make_checkpoint(config, processor, folder):
    """Saves the checkpoint, the conversation with its drawings, and transformers' results."""
    torch.manual_seed(0)
    model = randomise(transformers.AutoModelForImageTextToText.from_config(config), config.model_type)
    model.to(torch.bfloat16).save_pretrained(folder / "checkpoint")
    processor.save_pretrained(folder / "checkpoint")
    model = type(model).from_pretrained(folder / "checkpoint", dtype=torch.float32, attn_implementation="eager")

    messages = json.loads((VISION / "qwen35/case.json").read_text("utf-8"))["messages"]
    (folder / "case.json").write_text(json.dumps({"messages": messages}))
    for name, size in DRAWINGS.items():
        Image.open(VISION / "qwen35" / name).resize(size, Image.Resampling.NEAREST).save(folder / name, optimize=True)
    messages = json.loads(json.dumps(messages).replace('"type": "image_url"', '"type": "image"'))
    prompt = processor.tokenizer.apply_chat_template(
        messages, chat_template=processor.chat_template, add_generation_prompt=True, tokenize=False
    )
    drawings = [Image.open(folder / name) for name in DRAWINGS]
    inputs, mirrored = (
        processor(text=prompt, images=images, add_special_tokens=False, return_tensors="pt")
        for images in (drawings, list(map(ImageOps.mirror, drawings)))
    )
    tokens = inputs["input_ids"][0]
    with torch.no_grad():
        logits = model(**inputs).logits[0, -6:]
        assert relative_error(model(**mirrored).logits[0, -6:].numpy(), logits.numpy()) > 0.03, "it hardly sees"
        written = model.generate(**inputs, max_new_tokens=8, do_sample=False, eos_token_id=[])[0, len(tokens) :]
    np.savez_compressed(folder / "expected.npz", tokens=tokens, logits=logits, continuation=written)


def make(kind, folder):
    from conversion.base import TextModel
    from conversion.gemma import Gemma4Model

    Gemma4Model.set_vocab = TextModel._set_vocab_gpt2  # the toy vocabulary is not of Gemma's kind
    make_checkpoint(*KINDS[kind](), folder)
    if kind != "pixtral":  # only its checkpoint is of another kind than Mistral 3's
        convert_with_llama_cpp(folder / "checkpoint", folder / "model.gguf")
        convert_with_llama_cpp(folder / "checkpoint", folder / "mmproj.gguf", "--mmproj")


if __name__ == "__main__":
    for wanted in sys.argv[1:] or KINDS:
        make(wanted, Path(VISION, wanted))
