"""Codex, opencode, Aider and the AI SDK, each with the settings that docs/clients.md gives."""

import json
import os
import re
from pathlib import Path

import pytest

from tests.server.serving import TINY, serving
from tests.support import ROOT

pytestmark = pytest.mark.peers

CODEX_QUIET = """
[analytics]
enabled = false
[feedback]
enabled = false
[features]
apps = false
plugins = false
"""


def documented(language, containing, server):
    blocks = re.findall(rf"^```{language}\n(.*?)^```", (ROOT / "docs/clients.md").read_text("utf-8"), re.S | re.M)
    (block,) = (block for block in blocks if containing in block)
    return block.replace("http://127.0.0.1:8080", server.url)


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def test_codex_calls_a_tool_and_gets_its_result_back(programs, scripted):
    def answer(prompt):
        return "It says clay." if "nests of clay" in prompt else call("exec_command", cmd="cat notes.txt")

    scripted.answer = answer
    programs.write("work/notes.txt", "nests of clay")
    settings = documented("toml", "model_providers", scripted)
    programs.write(".codex/config.toml", f"check_for_update_on_startup = false\n{settings}{CODEX_QUIET}")
    output = programs.run("codex", "exec", "--skip-git-repo-check", "Read the notes.")
    assert output.strip().endswith("It says clay.") and len(scripted.prompts) == 2
    cached = scripted.metric("ovenbird_tokens_total", kind="cached")
    assert cached > 0.45 * scripted.metric("ovenbird_tokens_total", kind="prompt"), (
        "the second turn computes what is new"
    )


def test_opencode_calls_a_tool_and_gets_its_result_back(programs, scripted):
    def answer(prompt):
        if "<tool_call>" not in prompt:
            return "A title"
        return "It says clay." if "nests of clay" in prompt else call("read", filePath=str(programs.work / "notes.txt"))

    scripted.answer = answer
    programs.write("work/notes.txt", "nests of clay")
    programs.write(".config/opencode/opencode.json", documented("json", "baseURL", scripted))
    assert "It says clay." in programs.run("opencode", "run", "Read the notes.")


def aider(programs, server):
    programs.write(".aider.conf.yml", documented("yaml", "openai-api-base", server))
    programs.write(".aider/caches/model_prices_and_context_window.json", '{"fresh": {}}')  # or it would fetch them
    return programs.run("aider", "--no-git", "--yes-always", "--no-pretty", "--message=Write it.", "bird.txt")


def test_aider_edits_a_file(programs, scripted):
    scripted.answer = lambda prompt: "bird.txt\n```\nOvenbird\n```\n"
    aider(programs, scripted)
    assert (programs.work / "bird.txt").read_text() == "Ovenbird\n"


def test_aider_recognises_a_full_context(programs):
    programs.write("work/bird.txt", "A long file. " * 500)
    with serving(TINY) as server:
        assert "has hit a token limit" in aider(programs, server)


@pytest.mark.parametrize("more", ["", ", providerOptions: { openai: { store: false } }"], ids=["by id", "in full"])
def test_two_turns_of_the_ai_sdks_default_provider(programs, scripted, monkeypatch, more):
    if not (modules := os.environ.get("OVENBIRD_NODE_MODULES")):
        pytest.skip("point OVENBIRD_NODE_MODULES at a node_modules with ai, @ai-sdk/openai and zod")
    scripted.answer = lambda prompt: "Insects." if "eat?" in prompt else "The ovenbird."
    responses = scripted.catalog.responses
    referred = []
    find = responses.item
    monkeypatch.setattr(responses, "item", lambda *key: referred.append(key) or find(*key))
    (programs.work / "node_modules").symlink_to(Path(modules).absolute())
    program = documented("js", "createOpenAI", scripted).replace("{ model, messages }", f"{{ model, messages{more} }}")
    programs.write("work/chat.mjs", program)
    assert programs.run("node", "chat.mjs").endswith("The ovenbird.\nInsects.\n")
    assert "user: Name a bird.\nassistant: The ovenbird.\nuser: What does it eat?" in scripted.prompts[1]
    assert len(referred) == (0 if more else 1)
