"""Write transformers' results for clips of awkward lengths to tests/fixtures/audio/clips.npz."""

import numpy as np
import torch
import transformers

from tests.media.clips import KINDS, chirps, playing
from tests.support import ROOT, fixture_path

SECONDS = {"long": 10.33, "short": 0.13}  # past Qwen3-ASR's window of 8 s, and under its least length


def results(kind, seconds):
    folder = fixture_path(f"audio-models/{kind}/checkpoint")
    processor = transformers.AutoProcessor.from_pretrained(folder)
    name = transformers.AutoConfig.from_pretrained(folder).architectures[0]
    model = getattr(transformers, name).from_pretrained(folder, dtype=torch.float32)
    prompt = processor.tokenizer.apply_chat_template(
        playing(None), chat_template=processor.chat_template, add_generation_prompt=True, tokenize=False
    )
    inputs = processor(text=prompt, audio=[chirps(seconds)], add_special_tokens=False, return_tensors="pt")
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
