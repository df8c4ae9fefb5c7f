"""Requests in the shapes that Codex, Claude Code, Continue and Open WebUI send. The texts are ours.

Codex: codex-rs/codex-api/src/common.rs and codex-rs/tools/src/tool_spec.rs. Continue: core/llm/llms/Ollama.ts.
Open WebUI: backend/open_webui/utils/payload.py. Claude Code has no public source: its shape is from published
captures of its requests, and from its issue tracker (anthropics/claude-code, 68900).
"""

import json
import logging

import pytest

from tests.server.serving import TINY, TINY_OPTIONS, events, serving

RULES = "You are a careful engineer. " * 8
SHELL = {
    "type": "object",
    "properties": {"cmd": {"type": "string", "description": "What to run."}, "timeout": {"type": "number"}},
    "required": ["cmd"],
    "additionalProperties": False,
}
PATCH = '*** Begin Patch\n+print("é")\n*** End Patch'


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments}, ensure_ascii=False)}\n</tool_call>"


def codex(items):
    return {
        "model": "gpt-5-codex",
        "instructions": RULES,
        "input": [
            {"type": "message", "role": "developer", "content": [{"type": "input_text", "text": "Ask first."}]},
            {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "<cwd>/src</cwd>"}]},
            {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "Fix the bug."}]},
            *items,
        ],
        "tools": [
            {"type": "function", "name": "exec", "description": "Run.", "strict": False, "parameters": SHELL},
            {
                "type": "custom",
                "name": "apply_patch",
                "description": "Edit.",
                "format": {"type": "grammar", "syntax": "lark", "definition": r"start: /(.|\n)+/"},
            },
            {
                "type": "namespace",
                "name": "mcp__docs__",
                "description": "The manual.",
                "tools": [{"type": "function", "name": "find", "strict": False, "parameters": {"type": "object"}}],
            },
            {"type": "web_search", "external_web_access": False},
            {"type": "tool_search", "execution": "client", "description": "More.", "parameters": SHELL},
        ],
        "tool_choice": "auto",
        "parallel_tool_calls": True,
        "reasoning": {"effort": "medium", "summary": "auto"},
        "store": False,
        "stream": True,
        "include": ["reasoning.encrypted_content"],
        "prompt_cache_key": "thread-1",
        "text": {"verbosity": "low"},
        "client_metadata": {"x-codex-installation-id": "1"},
    }


def test_codex(server, script, caplog, monkeypatch):
    monkeypatch.setattr("ovenbird.server.request._skipped", set())
    script(f"<think>Hmm.</think>{call('exec', cmd='ls')}{call('apply_patch', input=PATCH)}{call('mcp__docs__find')}")
    with caplog.at_level(logging.WARNING):
        first = events(server.http.post("/v1/responses", json=codex([])))
    assert [record.args for record in caplog.records] == [("hosted tool", "web_search"), ("hosted tool", "tool_search")]
    items = [event["item"] for event in first if event["type"] == "response.output_item.done"]
    reasoning, shell, patch, find = items
    assert (shell["type"], shell["name"], json.loads(shell["arguments"])) == ("function_call", "exec", {"cmd": "ls"})
    assert (patch["type"], patch["name"], patch["input"]) == ("custom_tool_call", "apply_patch", PATCH)
    assert (find["type"], find["namespace"], find["name"]) == ("function_call", "mcp__docs__", "find")

    outputs = [{"type": f"{one['type']}_output", "call_id": one["call_id"], "output": "ok"} for one in items[1:]]
    script("Fixed.")
    history = [reasoning | {"encrypted_content": None}, shell, patch, find, *outputs]
    second = events(server.http.post("/v1/responses", json=codex(history)))[-1]
    assert (second["type"], second["response"]["output"][0]["content"][0]["text"]) == ("response.completed", "Fixed.")
    cached = second["response"]["usage"]["input_tokens_details"]["cached_tokens"]
    assert cached >= first[-1]["response"]["usage"]["input_tokens"]


def test_the_openai_client_reads_custom_and_namespaced_calls(server, script):
    script(call("apply_patch", input=PATCH) + call("mcp__docs__find"))
    body = {name: value for name, value in codex([]).items() if name not in ("stream", "client_metadata")}
    with server.client.responses.stream(**body) as stream:
        patch, find = stream.get_final_response().output
    assert (patch.input, find.namespace, find.name) == (PATCH, "mcp__docs__", "find")


def claude_code(nonce, turns):
    cached = {"cache_control": {"type": "ephemeral"}}
    reminder = {"type": "text", "text": "<system-reminder>Be brief.</system-reminder>"}
    return {
        "model": "claude-sonnet-5",
        "system": [
            {
                "type": "text",
                "text": f"x-anthropic-billing-header: cc_version=2.1.177; cc_entrypoint=cli; cch={nonce};",
            },
            {"type": "text", "text": "You are an agent.", **cached},
            {"type": "text", "text": RULES, **cached},
        ],
        "messages": [{"role": "user", "content": [reminder, {"type": "text", "text": "Fix it.", **cached}]}, *turns],
        "tools": [
            {
                "name": "Bash",
                "description": "Run.",
                "input_schema": {"$schema": "https://json-schema.org/draft/2020-12/schema", **SHELL},
            }
        ],
        "metadata": {"user_id": "1"},
        "max_tokens": 32000,
        "thinking": {"type": "adaptive", "display": "omitted"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        "output_config": {"effort": "high"},
        "stream": True,
    }


def test_claude_code(server, script):
    def send(body):
        headers = {"anthropic-version": "2023-06-01", "anthropic-beta": "claude-code-20250219"}
        return events(server.http.post("/v1/messages?beta=true", json=body, headers=headers))

    script(call("Bash", cmd="ls"))
    first = send(claude_code("36ee5", []))
    (use,) = [event["content_block"] for event in first if event["type"] == "content_block_start"]
    arguments = "".join(event["delta"]["partial_json"] for event in first if event["type"] == "content_block_delta")
    assert (use["name"], json.loads(arguments), first[-2]["delta"]["stop_reason"]) == (
        "Bash",
        {"cmd": "ls"},
        "tool_use",
    )

    result = {"type": "tool_result", "tool_use_id": use["id"], "content": "No such file", "is_error": True}
    turns = [
        {"role": "assistant", "content": [use | {"input": json.loads(arguments)}]},
        {"role": "user", "content": [result]},
    ]
    script("Fixed.")
    second = send(claude_code("0aaa9", turns))
    usage = second[-2]["usage"]
    assert second[-2]["delta"]["stop_reason"] == "end_turn"
    assert usage["cache_read_input_tokens"] >= first[0]["message"]["usage"]["input_tokens"]
    counted = server.http.post("/v1/messages/count_tokens?beta=true", json=claude_code("0", turns)).json()
    assert counted == {"input_tokens": usage["input_tokens"] + usage["cache_read_input_tokens"]}


def lines(response):
    assert response.status_code == 200, response.text
    return [json.loads(line) for line in response.text.splitlines()]


@pytest.fixture
def own_server():
    """`keep_alive` lasts beyond its request."""
    with serving(TINY, options=TINY_OPTIONS) as server:
        yield server


def test_continue(own_server):
    http = own_server.http
    shown = http.post("/api/show", json={"name": "model"}).json()
    assert shown["parameters"].split() == ["num_ctx", "2048"]
    options = {"temperature": 0.01, "num_predict": 4, "stop": ["<|endoftext|>", "/src/"], "num_ctx": 2048}
    common = {"model": "model", "options": options, "keep_alive": 1800}
    completion = lines(http.post("/api/generate", json=common | {"prompt": "def f(", "raw": True}))
    messages = [
        {"role": "system", "content": RULES},
        {"role": "user", "content": "List the files."},
        {"role": "thinking", "content": "Hmm."},
        {
            "role": "assistant",
            "content": "",
            "tool_calls": [{"function": {"name": "exec", "arguments": {"cmd": "ls"}}}],
        },
        {"role": "tool", "content": "a.py"},
    ]
    tools = [{"type": "function", "function": {"name": "exec", "description": "Run.", "parameters": SHELL}}]
    chat = lines(http.post("/api/chat", json=common | {"messages": messages, "tools": tools, "think": False}))
    assert (completion[-1]["eval_count"], chat[-1]["eval_count"]) == (4, 4)
    assert len(http.post("/api/embed", json={"model": "model", "input": ["a", "b"]}).json()["embeddings"]) == 2


def test_open_webui(server, script):
    http = server.http
    assert all(part.isdigit() for part in http.get("/api/version").json()["version"].split("."))
    (model,) = http.get("/api/tags").json()["models"]
    assert http.get("/api/ps").json()["models"][0]["model"] == model["model"]

    def send(messages):
        options = {"temperature": 0.8, "num_predict": 100, "num_ctx": 2048, "repeat_last_n": 64, "use_mmap": True}
        tools = [{"type": "function", "function": {"name": "exec", "parameters": SHELL}}]
        body = {"model": model["model"], "messages": messages, "stream": True, "options": options, "tools": tools}
        return lines(http.post("/api/chat", json=body))

    opening = [{"role": "system", "content": RULES}, {"role": "user", "content": "Which files are there?"}]
    script(call("exec", cmd="ls"))
    first = send(opening)
    (made,) = [one for line in first for one in line["message"].get("tool_calls", ())]
    calls = [{"index": 0, "id": made["id"], "function": {"name": "exec", "arguments": made["function"]["arguments"]}}]
    result = {"role": "tool", "content": "a.py", "tool_call_id": made["id"]}
    script("One.")
    second = send([*opening, {"role": "assistant", "content": "", "tool_calls": calls}, result])
    assert "".join(line["message"]["content"] for line in second) == "One."
    assert second[-1]["prompt_eval_cached_count"] >= first[-1]["prompt_eval_count"]

    script("Files")
    title = {
        "model": model["model"],
        "messages": opening,
        "stream": False,
        "max_completion_tokens": 1000,
        "chat_id": "1",
    }
    assert http.post("/v1/chat/completions", json=title).json()["choices"][0]["message"]["content"] == "Files"
