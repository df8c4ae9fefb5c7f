"""Write transformers' results for clips of awkward lengths to tests/fixtures/audio/clips.npz."""

import numpy as np
import torch
import transformers

from tests.media.clips import KINDS, chirps, playing
from tests.support import ROOT, fixture_path

SECONDS = {"long": 10.33, "short": 0.13}  # past Qwen3-ASR's window of 8 s, and under its least length


def inputs_of(kind, folder, samples):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer.apply_chat_template(playing(None), add_generation_prompt=True, tokenize=False)
    as_tensors = {"add_special_tokens": False, "return_tensors": "pt"}
    if kind == "qwen3-asr":
        return transformers.AutoProcessor.from_pretrained(folder)(text=prompt, audio=[samples], **as_tensors)
    # Gemma's whole processor needs torchvision, for videos.
    heard = transformers.AutoFeatureExtractor.from_pretrained(folder)([samples], return_tensors="pt")
    placeholders = transformers.Gemma4Processor.replace_audio_token(tokenizer, heard, 0)
    return {**tokenizer(prompt.replace(tokenizer.audio_token, placeholders), **as_tensors), **heard}


def results(kind, seconds):
    folder = fixture_path(f"audio-models/{kind}/checkpoint")
    name = transformers.AutoConfig.from_pretrained(folder).architectures[0]
    model = getattr(transformers, name).from_pretrained(folder, dtype=torch.float32)
    inputs = inputs_of(kind, folder, chirps(seconds))
    tokens = inputs["input_ids"][0]
    with torch.no_grad():
        logits = model(**inputs).logits[0, -6:]
        written = model.generate(**inputs, max_new_tokens=8, min_new_tokens=8, do_sample=False)[0, len(tokens) :]
    return {"tokens": tokens.numpy(), "logits": logits.numpy(), "continuation": written.numpy()}


if __name__ == "__main__":
    arrays = {
        f"{kind}.{length}.{name}": array
        for kind in KINDS
        for length, seconds in SECONDS.items()
        for name, array in results(kind, seconds).items()
    }
    np.savez_compressed(ROOT / "tests/fixtures/audio/clips.npz", **arrays)
