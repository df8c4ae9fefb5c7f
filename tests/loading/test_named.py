"""Named models, their file, and importing a Modelfile."""

import json
import shutil
import tomllib
from concurrent.futures import ThreadPoolExecutor

import pytest

from ovenbird import Engine, InputError, ModelError, OptionError, Transcriber
from ovenbird.loading.named import delete_named, find_named, save_named
from ovenbird.loading.ollama.modelfile import Modelfile
from ovenbird.loading.sources import locate
from tests.cli.invoking import invoke
from tests.support import fixture_path

GGUF = fixture_path("models/llama/model.gguf")
HELLO = [{"role": "user", "content": "Hello"}]
TURNS = "{{ range .Messages }}[{{ .Role }}] {{ .Content }}\n{{ end }}[assistant]"


def prompt_of(engine, messages=HELLO):
    return engine.tokenizer.decode(engine.chat_tokens(messages), special=False)


@pytest.fixture
def first_version(machine, registry):
    """The sample of the file's first version, which every later release must read. It is never edited."""
    shutil.copy(fixture_path("config/version-1.toml"), machine.config)
    shutil.copy(GGUF, machine.config.with_name("tiny.gguf"))
    shutil.copy(fixture_path("lora/adapter.gguf"), machine.config.parent)
    registry.add("library/tiny3.2:latest", system=b"The registry's.", params=b'{"top_k": 5, "min_p": 0.1}')
    invoke("pull", "ollama:tiny3.2")


def test_the_first_version_of_the_file_means_what_it_meant(first_version, machine):
    with Engine("Pirate:latest") as engine:
        assert (engine.name, engine.context_length, engine._options.cache_memory) == ("pirate", 96, 8 << 20)
        assert prompt_of(engine) == "system: You are a pirate.\nuser: Hi\nassistant: Arr\nuser: Hello\nassistant:"
        settings = engine.defaults
        assert (settings.temperature, settings.stop, settings.logit_bias) == (0.2, ("Avast",), {7: -1.5})
        assert settings.template_options == {"enable_thinking": False}
    with Engine("me/parrot:small") as engine:
        assert (engine.defaults.temperature, engine.defaults.max_tokens) == (0.2, 3)
        assert engine.defaults.lora == str(machine.config.with_name("adapter.gguf"))
        assert prompt_of(engine).startswith("system: You are a parrot.\nRepeat.\n")
    with Engine("tiny3.2") as engine:
        assert (engine.defaults.top_k, engine.defaults.min_p) == (2, 0.1)
        assert prompt_of(engine) == "[system] The registry's.\n[user] Hello\n[assistant]"


def test_the_caller_comes_before_the_file_and_a_name_works_in_every_command(first_version):
    with Engine("pirate", context_length=200) as engine:
        assert engine.context_length == 200
        assert prompt_of(engine, [{"role": "system", "content": "Mine"}, *HELLO]).startswith("system: Mine\nuser: Hi")
        expected = engine.chat(HELLO, max_tokens=4, seed=1)
    assert json.loads(invoke("run", "pirate", "Hello", "--max-tokens=4", "--seed=1", "--json").stdout)["tokens"] == (
        expected.tokens
    )
    assert json.loads(invoke("inspect", "pirate", "--json").stdout)["memory"]["context_length"] == 96
    assert "reference agrees" in invoke("compare", "pirate").stdout, "its device, in a command that opens no Engine"
    stores = {model["name"]: model["store"] for model in json.loads(invoke("list", "--json").stdout)}
    assert stores == dict.fromkeys(["pirate", "me/parrot:small", "tiny3.2"], "named") | {
        "ollama:tiny3.2:latest": "ovenbird"
    }


def test_a_named_checkpoint_shares_the_converted_copy(machine, tmp_path):
    checkpoint = fixture_path("models/llama/checkpoint")
    machine.config.write_text(f"[models.small]\nsource = '{checkpoint}'\nquantize = 'q8_0'\n")
    invoke("pull", checkpoint, "--quantize=q8_0")
    with Engine("small", device="reference") as engine:
        assert engine.metadata["general.file_type"] == 7
    assert len(list(tmp_path.glob("models/*.entry"))) == 1


GOOD = f'''# temperature = 9
[models.good]
source = '{GGUF}'
system = """
temperature = "inside a text"
"""
temperature = 0.5

'''


@pytest.mark.parametrize(
    ("table", "line", "message"),
    [
        ('[models.bad]\nsource = "a"\ntemperature = "hot"', 11, "models.bad.temperature: .*must be a number"),
        ('[models.bad]\nsource = "a"\ntemprature = 1', 11, "models.bad.temprature: .*did you mean temperature"),
        ('[models.bad]\nstop = [\n  "a",\n  3,\n]\nsource = "a"', 10, "models.bad.stop: "),
        ('[models.bad]\nsystem = "a"', 9, "models.bad: it needs a source"),
        ('[models]\nbad = "a/b"', 10, "models.bad: a model is a table"),
        ('[models]\nbad = {source = "a", cache_memory = "lots"}', 10, "models.bad.cache_memory: 'lots' is not a size"),
        ('[models.bad]\nsource = "a"\nmap_weights = "false"', 11, "models.bad.map_weights: it must be true or false"),
        ('[models.bad]\nsource = "a"\nmode = "static"', 11, "models.bad.mode: .*OpenVINO"),
        ('[models.bad]\nsource = "a"\n[[models.bad.messages]]\nrole = "me"', 11, "models.bad.messages: "),
        ('[models.bad.2]\nsource = "a"', 9, r'.*needs quotes: \[models."bad.2"\]'),
        ('[models.bad]\nsource = "a"\n[models.BAD]\nsource = "a"', 11, "models.BAD: this is the name bad again"),
    ],
)
def test_a_mistake_names_its_key_and_line_and_stops_no_other_model(machine, table, line, message):
    machine.config.write_text(GOOD + table)
    with pytest.raises(OptionError, match=f"config.toml, line {line}: {message}"):
        Engine("bad")
    assert locate("good").path == GGUF
    listing = invoke("list")
    assert "good" in listing.stdout and f"line {line}" in listing.stderr
    if "again" not in message:
        invoke("rm", "bad")
        assert not invoke("list").stderr


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'[models.a]\nsource = "C:\\Users\\me"', r"line 2.*single quotes"),
        (b'\n[model.a]\nsource = "x"', "line 2: model: there is no such key"),
        (b"version = 2", "line 1: version: .*upgrade Ovenbird"),
        ("[models.a]".encode("utf-16"), "save it as UTF-8"),
    ],
)
def test_a_file_that_cannot_be_read_is_never_written_and_stops_no_path(machine, content, message):
    machine.config.write_bytes(content)
    for use in (lambda: locate("a"), lambda: save_named("b", {"source": "x"})):
        with pytest.raises(OptionError, match=message):
            use()
    assert (machine.config.read_bytes(), locate(str(GGUF)).path) == (content, GGUF)


def test_a_named_speech_model_has_its_options_unless_the_caller_gives_others(machine, monkeypatch, tmp_path):
    def refuse(source, options):
        raise ModelError(f"{source.label} on {options.device} in {options.quantize}")

    (whisper := tmp_path / "whisper").mkdir()
    (whisper / "config.json").write_text('{"model_type": "whisper"}')
    machine.config.write_text(f"[models.ears]\nsource = '{whisper}'\ndevice = 'reference'\nquantize = 'q8_0'")
    monkeypatch.setattr("ovenbird.speech.whisper.open_whisper", refuse)
    for given, device in (({}, "reference"), ({"device": "cpu"}, "cpu")):
        with pytest.raises(ModelError, match=f"ears on {device} in q8_0"):
            Transcriber("ears", **given)


def test_a_batch_is_answered_again_when_its_named_model_has_changed(machine, tmp_path):
    def answer(system):
        table = f"source = '{GGUF}'\nollama_template = '''{TURNS}'''\ndevice = 'reference'\nsystem = '{system}'"
        machine.config.write_text(f"[models.pirate]\n{table}")
        invoke("batch", "pirate", source, "-o", tmp_path / "out.jsonl", "--max-tokens=1")
        return json.loads((tmp_path / "out.jsonl").read_text())["response"]["body"]

    source = tmp_path / "in.jsonl"
    source.write_text(json.dumps({"custom_id": "a", "url": "/v1/chat/completions", "body": {"messages": HELLO}}))
    first, again, changed = map(answer, ("Arr.", "Arr.", "Yo ho ho, and more."))
    assert first == again and changed["usage"]["prompt_tokens"] > first["usage"]["prompt_tokens"]


def test_names_that_go_round_end(machine):
    machine.config.write_text('[models.a]\nsource = "b"\n[models.b]\nsource = "a"\n')
    with pytest.raises(ModelError, match="no model of that name"):
        locate("a")


COMMENTED = """\
# My models.

[models.a]  # the first
source = "x"  # why this one
top_k = 1

# About b,
# at length.
[models.b]
source = 'y'
[models.b.template_options]
x = 1

# About c.
[models.c]
source = "z"
# The end.
"""


@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_writing_keeps_the_users_comments_where_they_were(machine, line_end):
    def text():
        content = machine.config.read_bytes().decode()
        assert content.count("\n") == content.count(line_end)
        return content.replace(line_end, "\n")

    machine.config.write_bytes(COMMENTED.replace("\n", line_end).encode("utf-8-sig"))
    save_named("A:latest", {"source": "w", "seed": 2})
    changed = COMMENTED.replace('"x"', '"w"').replace("top_k = 1", "seed = 2")
    assert text() == changed
    save_named("d.1", {"source": "v"})
    assert text() == changed + '\n[models."d.1"]\nsource = "v"\n'
    delete_named("b")
    assert "\n# About c.\n[models.c]\n" in text() and "models.b" not in text()
    delete_named("c")
    assert [line for line in text().splitlines() if "#" in line] == [
        line for line in changed.splitlines() if "#" in line
    ]


@pytest.mark.parametrize(
    "layout", ["", "[models]\na.source = 'x'", "[models]\na = {source = 'x'}", "models = {a = {source = 'x'}}"]
)
def test_any_text_is_written_into_any_layout(machine, layout):
    machine.config.write_text(layout)
    texts = ["a\nb\\", "\n[models.x]\n'''\"\"\"", "it'''s\n\"q\"", "\x1b\r\n\0é", "# a\n'"]
    for name in "ab":
        for text in texts:
            keys = {"source": "y", "system": text, "messages": [{"role": "user", "content": text}], "stop": [text]}
            save_named(name, keys)
            assert tomllib.loads(machine.config.read_text("utf-8"))["models"][name] == keys
    delete_named("a")
    assert (find_named("a"), find_named("b").source) == (None, "y")


def test_writers_at_once_lose_nothing(machine):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda number: save_named(f"m{number}", {"source": "x"}), range(12)))
    assert len(tomllib.loads(machine.config.read_text())["models"]) == 12


MODELFILE = f'''\
# A comment
from tiny
PARAMETER temperature 0.25
parameter stop "<end> "
PARAMETER stop STOP
PARAMETER num_ctx 9999999
PARAMETER num_predict -1
PARAMETER repeat_last_n 8
PARAMETER num_gpu 99
TEMPLATE """{TURNS}"""
SYSTEM """
Say "arr".
# Always.
"""
MESSAGE user Is it # one?
MESSAGE assistant "Aye,
it is."
'''


def test_create_imports_a_modelfile_and_pulls_its_source(registry, machine, tmp_path):
    registry.add("library/tiny:latest", system=b"Replaced.", params=b'{"top_k": 5}')
    (tmp_path / "Modelfile").write_bytes(MODELFILE.replace("\n", "\r\n").encode("utf-8-sig"))
    assert "num_gpu has no effect" in invoke("create", "pirate", "-f", tmp_path / "Modelfile").stderr
    with Engine("pirate", device="reference") as engine:
        settings = engine.defaults
        assert (settings.temperature, settings.top_k, settings.stop) == (0.25, 5, ("<end> ", "STOP"))
        assert (settings.repeat_last_n, settings.max_tokens) == (8, None)
        assert engine.context_length == engine.metadata["llama.context_length"]
        turns = '[system] \nSay "arr".\n# Always.\n\n[user] Is it # one?\n[assistant] Aye,\nit is.\n[user] Hello\n'
        assert prompt_of(engine) == turns + "[assistant]"


def test_a_modelfile_is_written_as_it_is_read():
    modelfile = Modelfile.parse(MODELFILE, "Modelfile")
    assert Modelfile.parse(str(modelfile), "again") == modelfile


def test_a_modelfiles_paths_start_at_its_folder(machine, tmp_path):
    shutil.copy(GGUF, tmp_path)
    shutil.copy(fixture_path("lora/adapter.gguf"), tmp_path)
    (tmp_path / "Modelfile").write_text("FROM ./model.gguf\nADAPTER adapter.gguf")
    invoke("create", "tuned", "-f", tmp_path / "Modelfile")
    assert find_named("tuned").keys == {"source": str(tmp_path / "model.gguf"), "lora": str(tmp_path / "adapter.gguf")}
    invoke("rm", "tuned")
    assert (find_named("tuned"), (tmp_path / "model.gguf").exists()) == (None, True)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("SYSTEM a", "no FROM line"),
        ("FROM a\n\nSYSTM b", "line 3: 'SYSTM' is not one of"),
        ('FROM a\nSYSTEM """b\nc', "line 2: the quote"),
        ('FROM a\nSYSTEM """b\nc"""\nPARAMETER top_p 2', "line 4: the parameter top_p must be"),
        ("FROM a\nPARAMETER cache_dir /tmp", "line 2: the parameter 'cache_dir' is not supported"),
        ("FROM a\nMESSAGE me hello", "line 2: a MESSAGE's role"),
    ],
)
def test_a_mistake_in_a_modelfile_names_its_line(text, message):
    with pytest.raises(InputError, match=message):
        Modelfile.parse(text, "Modelfile")


@pytest.mark.parametrize("source", ["tiny", pytest.param("owner/seeing:F16", marks=pytest.mark.peers)])
def test_a_download_that_a_named_model_runs_goes_only_with_that(registry, hub, machine, source):
    registry.add("library/tiny:latest")
    for name in ("one", "two"):
        invoke("create", name, "-f", "-", stdin=f"FROM {source}")
    weights = locate(source).path
    assert "until no named model needs them: one, two" in invoke("rm", source).stdout
    invoke("rm", "one")
    assert [model["name"] for model in json.loads(invoke("list", "--json").stdout)] == ["two"]
    assert locate("two").path.read_bytes() == GGUF.read_bytes()
    invoke("rm", "two")
    assert not weights.exists()
