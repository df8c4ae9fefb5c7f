"""Published models, from the hub through the public API, against transformers."""

import numpy as np
import pytest

from ovenbird import Engine
from ovenbird.loading.convert import convert_checkpoint
from ovenbird.loading.sources import locate
from tests.support import DEVICES, SMOLLM, relative_error

pytestmark = pytest.mark.peers

GPT2 = "openai-community/gpt2"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
TEXTS = ["The ovenbird builds a domed nest.", "Où est la gare ?", "x", "Tokenizers split UNAFFABLE words. " * 20]


@pytest.mark.parametrize("model", [GPT2, SMOLLM])
def test_greedy_text_and_logits(model):
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    folder, prompt = locate(model).path, "The meaning of life is"
    tokenizer = AutoTokenizer.from_pretrained(folder)
    theirs = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    ids = tokenizer(prompt, return_tensors="pt").input_ids
    with torch.no_grad():
        continued = theirs.generate(ids, max_new_tokens=32, do_sample=False)
        logits = theirs(continued).logits[0].numpy()
    with Engine(model, threads=1) as engine:
        session = engine.session(temperature=0, max_tokens=32)
        session.add_query_chunk(prompt)
        assert session.predict().text == tokenizer.decode(continued[0, ids.shape[1] :], skip_special_tokens=True)
        assert relative_error(engine.logits(continued[0].tolist()), logits) < 0.002


@pytest.fixture(scope="module")
def minilm_embeddings():
    import torch
    from transformers import AutoModel, AutoTokenizer

    folder = locate(MINILM).path
    tokenizer, model = AutoTokenizer.from_pretrained(folder), AutoModel.from_pretrained(folder)
    with torch.no_grad():
        means = [model(**tokenizer(text, return_tensors="pt")).last_hidden_state[0].mean(0) for text in TEXTS]
    return torch.nn.functional.normalize(torch.stack(means)).numpy()


@pytest.mark.parametrize("device", DEVICES)
def test_minilm_embeddings(device, minilm_embeddings):
    with Engine(MINILM, device=device, threads=1) as engine:
        ours = engine.embed(TEXTS)
    assert np.linalg.norm(ours, axis=1) == pytest.approx(1, abs=1e-5)
    assert (ours * minilm_embeddings).sum(axis=1).min() > 0.999


def test_llama_cpp_embeds_with_the_converted_minilm(minilm_embeddings, tmp_path):
    from llama_cpp import Llama

    convert_checkpoint(locate(MINILM).path, tmp_path / "minilm.gguf")
    theirs = Llama(str(tmp_path / "minilm.gguf"), embedding=True, n_threads=1, n_threads_batch=1, verbose=False)
    assert (np.array(theirs.embed(TEXTS, normalize=True)) * minilm_embeddings).sum(axis=1).min() > 0.999
