"""llama-server's own routes, and filling in the middle in every dialect."""

import numpy as np
import pytest

from ovenbird.formats.gguf import read_gguf
from tests.server.serving import HELLO, TEMPLATE, TINY, events, serving, variant

PREFIX, SUFFIX, MIDDLE = 200, 201, 202


@pytest.fixture(scope="module")
def coder(tmp_path_factory):
    markers = {"pre": PREFIX, "suf": SUFFIX, "mid": MIDDLE}
    changes = {f"tokenizer.ggml.fim_{role}_token_id": token for role, token in markers.items()}
    with serving(variant(tmp_path_factory.mktemp("coder") / "coder.gguf", changes)) as server:
        yield server


def test_every_dialect_fills_in_the_middle(coder):
    engine = coder.catalog.served["coder"].runner
    before, after = "def f(", "):"
    encode = engine.tokenizer.encode
    ids = [*encode("", add_bos=True), PREFIX, *encode(before), SUFFIX, *encode(after), MIDDLE]
    with engine.session(temperature=0, max_tokens=8) as session:
        session.add_query_chunk(ids)
        expected = session.predict().text

    greedy = {"temperature": 0, "max_tokens": 8}
    infill = {"input_prefix": before, "input_suffix": after, "temperature": 0, "n_predict": 8}
    pieces = events(coder.http.post("/infill", json=infill | {"stream": True}))
    assert coder.http.post("/infill", json=infill).json()["content"] == expected
    assert "".join(piece["content"] for piece in pieces) == expected
    assert (pieces[-1]["stop"], pieces[-1]["stop_type"], pieces[-1]["tokens_evaluated"]) == (True, "limit", len(ids))
    assert (
        coder.client.completions.create(model="coder", prompt=before, suffix=after, **greedy).choices[0].text
        == expected
    )
    assert coder.ollama.generate("coder", before, suffix=after, options=greedy).response == expected


def test_other_files_come_before_the_gap(coder):
    infill = {"input_prefix": "a", "input_suffix": "b", "n_predict": 0}
    extra = {"input_extra": [{"filename": "x.py", "text": "z" * 100}]}
    bare, with_file = (coder.http.post("/infill", json=body).json() for body in (infill, infill | extra))
    assert with_file["tokens_evaluated"] >= bare["tokens_evaluated"] + 100


def test_continue_can_tell_that_a_model_fills_in_the_middle(coder, server):
    assert "insert" in coder.ollama.show("coder").capabilities
    assert ".Suffix" in coder.ollama.show("coder").template
    assert ".Suffix" not in server.ollama.show("model").template


def test_a_model_without_the_tokens_refuses(server):
    response = server.http.post("/infill", json={"input_prefix": "a", "input_suffix": "b"})
    assert response.status_code == 400
    assert "fill-in-the-middle" in response.json()["error"]["message"]


def test_the_applied_template_completes_as_the_chat_does(server):
    prompt = server.http.post("/apply-template", json={"messages": HELLO}).json()["prompt"]
    assert prompt.endswith("user: Hello\nassistant:")
    answer = server.http.post("/completion", json={"prompt": prompt, "n_predict": 8, "temperature": 0, "n_probs": 2})
    assert answer.json()["content"] == server.chat(temperature=0).choices[0].message.content
    assert [len(entry["top_logprobs"]) for entry in answer.json()["completion_probabilities"]] == [2] * 8


def test_props(server):
    props = server.http.get("/props").json()
    assert (props["default_generation_settings"]["n_ctx"], props["chat_template"]) == (2048, TEMPLATE)


def test_openais_routes_need_no_v1(server):
    client = server.client.with_options(base_url=server.url)
    answer = client.chat.completions.create(model="model", messages=HELLO, max_tokens=8, seed=1)
    assert answer.choices == server.chat(seed=1).choices
    assert [model.id for model in client.models.list()] == ["model"]


def test_sentencepiece_pieces_keep_their_spaces_and_bytes(tmp_path):
    size = len(read_gguf(TINY).metadata["tokenizer.ggml.tokens"])
    words = ["▁", "is", "▁is"]
    unused = [f"<unused{number}>" for number in range(size - 259 - len(words))]
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *words, *unused]
    kinds = [2, 3, 3, *[6] * 256, *[1] * len(words), *[5] * len(unused)]
    vocabulary = {"model": "llama", "tokens": tokens, "token_type": kinds, "scores": np.zeros(size, np.float32)}
    path = variant(tmp_path / "spm.gguf", {f"tokenizer.ggml.{key}": value for key, value in vocabulary.items()})
    with serving(path) as server:
        answer = server.http.post("/tokenize", json={"content": "This is 媽", "with_pieces": True}).json()
    assert [token["piece"] for token in answer["tokens"]] == [" ", "T", "h", "is", " is", " ", [229], [170], [189]]


def test_a_text_parts_own_keys_reach_the_template():
    template = "{% for p in messages[0].content %}{{ p.language }}{{ p.cache_control }}:{{ p.text }}{% endfor %}"
    part = {"type": "text", "text": "Hallo", "language": "de", "cache_control": {"type": "ephemeral"}}
    with serving(TINY, options={"chat_template": template, "threads": 1}) as server:
        response = server.http.post("/apply-template", json={"messages": [{"role": "user", "content": [part]}]})
    assert response.json()["prompt"].endswith("de:Hallo")
