"""Embedding models that are decoders without their causal mask: LFM2.5-Embedding and voyage-4-nano."""

import numpy as np
import pytest

from ovenbird import Engine
from ovenbird.formats.gguf import read_gguf
from tests.loading.test_convert import Checkpoint, declare_pooling
from tests.models.running import edited, tiny
from tests.support import DEVICES, relative_error, write_gguf

TEXTS = [[1, 40, 41, 42, 43, 44, 45], [1], [1, 50], [1, *range(60, 130)]]


def embeddings(model, tmp_path, device="reference"):
    with Engine(model, device=device, threads=1, cache_dir=tmp_path / "cache") as engine:
        assert not engine.can_generate
        return engine.embed(TEXTS)


def unit(vectors):
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


@pytest.fixture
def lfm2_embedding(tmp_path):
    checkpoint = Checkpoint(tmp_path, "lfm2")
    code = {"AutoModel": "modeling_lfm2_bidirectional.Lfm2BidirectionalModel"}
    checkpoint.configure(architectures=["Lfm2BidirectionalModel"], auto_map=code)
    declare_pooling(checkpoint, {"pooling_mode_cls_token": True}, "Normalize")
    return checkpoint


@pytest.fixture
def voyage(tmp_path):
    """The checkpoint, and its projection."""
    checkpoint = Checkpoint(tmp_path, "qwen3")
    code = {"AutoModel": "modeling_qwen3_bidirectional.Qwen3BidirectionalModel"}
    checkpoint.configure(use_bidirectional_attention=True, auto_map=code, num_labels=96)
    projection = np.random.default_rng(0).normal(size=(96, checkpoint.config["hidden_size"])).astype(np.float32)
    checkpoint.change_weights(lambda weights: weights | {"linear.weight": projection})
    declare_pooling(checkpoint, {"pooling_mode_mean_tokens": True}, "Normalize")
    return checkpoint, projection


def test_a_centred_kernel_without_its_last_tap_is_a_causal_one(tmp_path):
    file = tiny("lfm2")
    kernels = {name: tensor.to_array() for name, tensor in file.tensors.items() if name.endswith("conv.conv.weight")}

    def with_taps(name, taps, settings):
        padded = {key: np.pad(kernel[:, 1:], [(0, 0), taps]) for key, kernel in kernels.items()}
        changed = edited(file, {"attention.causal": False} | settings, padded)
        return embeddings(write_gguf(tmp_path / name, changed.metadata, changed.tensors), tmp_path)

    causal = with_taps("causal.gguf", (1, 0), {"shortconv.centred": False})
    assert relative_error(with_taps("centred.gguf", (0, 1), {}), causal) < 0.002


@pytest.mark.parametrize("device", DEVICES)
def test_texts_of_one_batch_differ_and_do_not_see_each_other(device, lfm2_embedding, tmp_path):
    with Engine(lfm2_embedding.folder, device="reference", cache_dir=tmp_path / "cache") as engine:
        alone = np.concatenate([engine.embed([text]) for text in TEXTS])
    assert relative_error(embeddings(lfm2_embedding.folder, tmp_path, device), alone) < 0.01
    assert np.triu(alone @ alone.T, 1).max() < 0.99


def test_voyage_looks_both_ways_and_projects(voyage, tmp_path):
    checkpoint, projection = voyage
    plain = edited(tiny("qwen3"), {"attention.causal": False, "pooling_type": 1})
    pooled = embeddings(write_gguf(tmp_path / "plain.gguf", plain.metadata, plain.tensors), tmp_path)
    assert relative_error(embeddings(checkpoint.folder, tmp_path), unit(pooled @ projection.T)) < 0.002


def hidden_states(model):
    import torch

    with torch.no_grad():
        return [model(input_ids=torch.tensor([text]), use_cache=False)[0][0].numpy() for text in TEXTS]


@pytest.mark.peers
def test_lfm2_embedding_matches_transformers_with_centred_convolutions(lfm2_embedding, tmp_path, monkeypatch):
    import torch
    from transformers.models.lfm2.modeling_lfm2 import Lfm2Model, Lfm2ShortConv

    def centred(self, hidden_states, **_):
        before, after, x = self.in_proj(hidden_states).mT.chunk(3, dim=1)
        x = torch.nn.functional.conv1d(before * x, self.conv.weight, padding="same", groups=x.shape[1])
        return self.out_proj((after * x).mT)

    monkeypatch.setattr(Lfm2ShortConv, "forward", centred)
    model = Lfm2Model.from_pretrained(lfm2_embedding.folder, dtype=torch.float32, attn_implementation="eager")
    model.config.is_causal = False
    expected = unit(np.array([rows[0] for rows in hidden_states(model)]))
    assert relative_error(embeddings(lfm2_embedding.folder, tmp_path), expected) < 0.002


@pytest.mark.peers
def test_its_gguf_matches_llama_cpp(lfm2_embedding, tmp_path, monkeypatch):
    from llama_cpp import Llama

    file = edited(lfm2_embedding.convert("f32"), {"shortconv.centred": None})  # as llama.cpp's converter writes it
    path = write_gguf(tmp_path / "theirs.gguf", file.metadata, file.tensors)
    assert read_gguf(path).metadata["lfm2.attention.causal"] is False
    peer = Llama(str(lfm2_embedding.target), embedding=True, n_threads=1, n_threads_batch=1, verbose=False)
    monkeypatch.setattr(peer, "tokenize", lambda text, **_: TEXTS[int(text)])
    expected = np.array([peer.embed(str(index)) for index in range(len(TEXTS))])
    assert relative_error(embeddings(path, tmp_path), unit(expected)) < 0.005


@pytest.mark.peers
def test_voyage_matches_transformers_with_its_projection(voyage, tmp_path):
    import torch
    from transformers import Qwen3Model

    checkpoint, projection = voyage
    model = Qwen3Model.from_pretrained(checkpoint.folder, dtype=torch.float32, attn_implementation="eager")
    model.config.is_causal = False
    expected = unit(np.array([(rows @ projection.T).mean(0) for rows in hidden_states(model)]))
    assert relative_error(embeddings(checkpoint.folder, tmp_path), expected) < 0.002
