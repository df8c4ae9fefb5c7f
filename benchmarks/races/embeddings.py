"""Embedding 1,000 texts of mixed length, from strings to vectors, against ONNX Runtime and sentence-transformers."""

import math
import random
import time
from collections.abc import Callable, Iterator
from functools import partial
from pydoc_data.topics import topics

import numpy as np

from benchmarks.harness import Result, Setup, alternate
from ovenbird import Engine

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
ONNX_MODEL = "Xenova/all-MiniLM-L6-v2"  # the same float32 weights
TEXTS = 1000
WORDS = (3, 120)
MAX_SEQ_LENGTH = 256
BATCH = 32  # sentence-transformers' default

Embed = Callable[[list[str]], np.ndarray]


def run(setup: Setup) -> Iterator[Result]:
    texts = mixed_texts()
    opened = partial(Engine, MODEL, threads=setup.threads)
    with opened() as exact, opened(quantize="q8_0") as quantized:
        embedders = {
            "F32": partial(exact.embed, truncate=True),
            "Q8_0": partial(quantized.embed, truncate=True),
            "ONNX Runtime": onnx_runtime(setup.threads),
            "sentence-transformers": sentence_transformers(setup.threads),
        }
        for embed in embedders.values():
            embed(texts[:BATCH])
        vectors = {}

        def speed(name: str) -> float:
            start = time.perf_counter()
            vectors[name] = embedders[name](texts)
            return TEXTS / (time.perf_counter() - start)

        trial = {name: speed(name) for name in ("ONNX Runtime", "sentence-transformers")}
        slower, faster = sorted(trial, key=trial.__getitem__)
        sides = [partial(speed, name) for name in ("F32", faster, "Q8_0")]
        exact_speeds, peer_speeds, quantized_speeds = alternate(setup.rounds, *sides)
        tokens = sum(len(exact.embedding_tokens(text, truncate=True)) for text in texts)

    errors = {name: worst_error(found, vectors["sentence-transformers"]) for name, found in vectors.items()}
    assert max(errors["F32"], errors["ONNX Runtime"]) < 0.01, f"the sides must compute the same: {errors}"
    for kind, speeds, target in (("F32", exact_speeds, 1.5), ("Q8_0", quantized_speeds, None)):
        note = f"{tokens:,} tokens; worst error {errors[kind]:.2g}; {slower} ran once, at {trial[slower]:.0f} texts/s"
        work = f"Embedding, {TEXTS:,} texts"
        yield Result(work, f"MiniLM-L6-{kind}", "texts/s", speeds, peer_speeds, faster, at_least=target, note=note)


def mixed_texts() -> list[str]:
    """Pieces of Python's language reference, from a query's length to a passage's, log-uniformly."""
    words = [word for topic in topics.values() for word in topic.split() if word.rstrip(",.").isalpha()]
    generator = random.Random(0)
    texts = []
    for _ in range(TEXTS):
        length = round(math.exp(generator.uniform(*map(math.log, WORDS))))
        start = generator.randrange(len(words) - length)
        texts.append(" ".join(words[start : start + length]))
    return texts


def worst_error(vectors: np.ndarray, truth: np.ndarray) -> float:
    return float(np.linalg.norm(vectors - truth, axis=1).max())  # the true vectors have unit length


def sentence_transformers(threads: int) -> Embed:
    import torch
    from sentence_transformers import SentenceTransformer

    torch.set_num_threads(threads)
    return partial(SentenceTransformer(MODEL, device="cpu").encode, batch_size=BATCH)


def onnx_runtime(threads: int) -> Embed:
    """Texts are sorted by their number of tokens, so that a batch has as little padding as it can."""
    import onnxruntime
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    path = hf_hub_download(ONNX_MODEL, "onnx/model.onnx")
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    tokenizer = Tokenizer.from_file(hf_hub_download(ONNX_MODEL, "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.enable_truncation(MAX_SEQ_LENGTH)

    def embed_batch(batch: list[list[int]]) -> np.ndarray:
        longest = max(map(len, batch))
        ids = np.array([row + [0] * (longest - len(row)) for row in batch], np.int64)  # [texts, tokens]
        mask = (ids != 0).astype(np.int64)
        hidden = session.run(None, {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)})[0]
        sums = np.einsum("btw,bt->bw", hidden, mask.astype(np.float32))
        return sums / np.linalg.norm(sums, axis=1, keepdims=True)

    def embed(texts: list[str]) -> np.ndarray:
        rows = [encoding.ids for encoding in tokenizer.encode_batch_fast(texts)]
        order = np.argsort([len(row) for row in rows])
        batches = ([rows[index] for index in order[start : start + BATCH]] for start in range(0, len(rows), BATCH))
        return np.concatenate([embed_batch(batch) for batch in batches])[np.argsort(order)]

    return embed
