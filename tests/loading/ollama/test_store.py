import hashlib
import json
from dataclasses import replace

import pytest

from ovenbird import Engine, ModelError, TemplateError
from ovenbird.loading.readers import load_model
from tests.support import fixture_path

GGUF = fixture_path("models/llama/model.gguf")
TINY = "registry.ollama.ai/library/tiny/latest"
TURNS = b"{{ range .Messages }}[{{ .Role }}] {{ .Content }}\n{{ end }}[assistant]"


@pytest.mark.parametrize(
    ("name", "place"),
    [
        ("tiny", "registry.ollama.ai/library/tiny/latest"),
        ("tiny3.2:1b-q4_k_m", "registry.ollama.ai/library/tiny3.2/1b-q4_K_M"),
        ("someone/tiny:1b", "registry.ollama.ai/someone/tiny/1b"),
        ("hf.co/Owner/Tiny-GGUF:F16", "hf.co/Owner/Tiny-GGUF/F16"),
    ],
)
def test_ollamas_models_are_read_in_place_with_their_parameters(ollama, options, name, place):
    ollama(place, template=b"{{ .Prompt }}", model=GGUF.read_bytes(), params=b'{"stop": ["END"], "temperature": 1}')
    model = load_model(f"ollama:{name}", options)
    assert (model.name, model.file.path.parent.name) == (name, "blobs")
    assert (model.defaults, model.stop) == ({"temperature": 1}, ("END",))


def test_what_ollama_lacks_is_explained(ollama, options):
    ollama("registry.ollama.ai/library/remote/cloud")
    ollama("registry.ollama.ai/library/cut/latest").write_text('{"layers": [')
    ollama("registry.ollama.ai/library/odd/latest").write_text('{"layers": [{"mediaType": "", "digest": "../x"}]}')
    messages = {"absent:1b": "ovenbird pull ollama:absent:1b", "remote:cloud": "no GGUF"}
    for name, message in (messages | {"cut": "not valid JSON", "odd": "damaged", "../x": "not a model's name"}).items():
        with pytest.raises(ModelError, match=message):
            load_model(f"ollama:{name}", options)


def test_an_adapter_applies(ollama):
    adapter = fixture_path("lora/adapter.gguf")
    ollama(TINY, model=GGUF.read_bytes(), adapter=adapter.read_bytes())
    with Engine("tiny", device="reference") as tuned, Engine(GGUF, device="reference") as base:
        settings = {"temperature": 0, "max_tokens": 2, "logprobs": 0}
        assert tuned.complete("Hi", **settings) == base.complete("Hi", lora=adapter, **settings)
        assert tuned.complete("Hi", **settings).logprobs != base.complete("Hi", **settings).logprobs


@pytest.mark.parametrize(("asked", "flag", "expected"), [(100, None, 100), (100, 50, 50), (1 << 20, None, None)])
def test_num_ctx_is_the_context_up_to_the_trained_one(ollama, options, asked, flag, expected):
    ollama(TINY, model=GGUF.read_bytes(), params=json.dumps({"num_ctx": asked}).encode())
    model = load_model("tiny", replace(options, context_length=flag))
    assert model.context_length == (expected or model.trained_context)


def test_the_newer_layout_and_its_manifest_lists(ollama, options):
    """As manifest/paths.go and manifest.go have them: the name is a link to a blob, which may list other manifests."""
    older = ollama(TINY, model=GGUF.read_bytes(), system=b"older")
    store = older.parents[4]

    def stored(content):
        (store / f"blobs/sha256-{hashlib.sha256(content).hexdigest()}").write_bytes(content)
        return f"sha256:{hashlib.sha256(content).hexdigest()}"

    def child(runner):
        manifest = ollama(f"registry.ollama.ai/library/{runner}/x", model=GGUF.read_bytes(), system=runner.encode())
        return manifest.read_bytes()

    def name(place, *children):
        path = store / "manifests-v2" / place
        path.parent.mkdir(parents=True)
        path.write_text(
            json.dumps({"mediaType": "application/vnd.ollama.manifest.list.v2+json", "manifests": children})
        )

    mlx = {"runner": "mlx", "digest": stored(b'{"layers": []}')}
    ggml = json.loads(child("ggml")) | {"runner": "ggml"}
    name("ollama.com/library/tiny/latest", mlx, ggml, {"runner": "llamacpp", "digest": stored(child("llamacpp"))})
    name("host%3A5000/me/partly/1b", {"runner": "llamacpp", "digest": "sha256:" + "0" * 64}, ggml)
    name("ollama.com/library/apple/latest", mlx)
    assert load_model("tiny", options).preamble[0]["content"] == "llamacpp"
    assert load_model("host:5000/me/partly:1b", options).preamble[0]["content"] == "ggml"
    with pytest.raises(ModelError, match="no GGUF"):
        load_model("apple", options)


def test_every_sampling_parameter_applies(ollama, options, caplog):
    sampling = {"top_k": 20, "min_p": 0.1, "repeat_penalty": 1.2, "presence_penalty": 1.5, "frequency_penalty": 0.5}
    parameters = sampling | {"num_predict": 7, "seed": -1, "num_gpu": 0}
    ollama(TINY, model=GGUF.read_bytes(), params=json.dumps(parameters).encode())
    assert load_model("ollama:tiny", options).defaults == sampling | {"max_tokens": 7}
    assert not caplog.text


def prompt_of(messages):
    with Engine("ollama:tiny", device="reference") as engine, engine.session(max_tokens=1) as session:
        for role, content in messages:
            session.add_message(role, content)
        reply = session.predict()
        return engine.tokenizer.decode(session.tokens[: reply.usage.prompt_tokens], special=False)


def test_a_renderer_chooses_a_template_of_ours(ollama):
    ollama(TINY, model=GGUF.read_bytes(), template=b"{{ .Prompt }}", config=b'{"renderer": "gemma4-small"}')
    assert prompt_of([("user", "Hi")]) == "<|turn>user\nHi<turn|>\n<|turn>model\n"


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        ({"template": b"{{ .Prompt }}"}, "probably a base model"),
        ({"template": b'{{ template "x" }}'}, "Go syntax.*template is not supported"),
        ({"config": b'{"renderer": "unheard-of"}'}, "renderer 'unheard-of'"),
    ],
)
def test_a_model_that_cannot_chat_still_opens_and_says_why(ollama, layers, message):
    ollama(TINY, model=GGUF.read_bytes(), **layers)
    with pytest.raises(TemplateError, match=message):
        prompt_of([("user", "Hi")])
