"""One conversation as each dialect's request, and what their answers have in common."""

import json

CHAT = "/v1/chat/completions"
RESPONSES = "/v1/responses"
MESSAGES = "/v1/messages"
OLLAMA = "/api/chat"
CONVERSATIONS = [CHAT, RESPONSES, MESSAGES, OLLAMA]


def messages_in(kind, **body):
    """The messages that the engine would get for a request."""
    return [message for message, _ in kind.parse(body).placed_messages()]


def turns_field(path):
    return "input" if path == RESPONSES else "messages"


def request(path, turns, **fields):
    return {turns_field(path): turns, "max_tokens": 1, "stream": False, **fields}


def tool(path, name, parameters):
    function = {"name": name, "parameters": parameters}
    if path == MESSAGES:
        return {"name": name, "input_schema": parameters}
    return {"type": "function", **function} if path == RESPONSES else {"type": "function", "function": function}


def tool_exchange(path, call_id, name, arguments, result):
    """A call and its result, which are two turns in every dialect."""
    if path == MESSAGES:
        return [
            {"role": "assistant", "content": [{"type": "tool_use", "id": call_id, "name": name, "input": arguments}]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": call_id, "content": result}]},
        ]
    function = {"name": name, "arguments": arguments if path == OLLAMA else json.dumps(arguments)}
    if path == RESPONSES:
        return [
            {"type": "function_call", "call_id": call_id, **function},
            {"type": "function_call_output", "call_id": call_id, "output": result},
        ]
    return [
        {"role": "assistant", "tool_calls": [{"id": call_id, "function": function}]},
        {"role": "tool", "tool_call_id": call_id, "content": result},
    ]


def token_counts(path, answer):
    """The tokens of the prompt, and how many of them were cached."""
    if path == OLLAMA:
        return answer["prompt_eval_count"], answer["prompt_eval_cached_count"]
    usage = answer["usage"]
    if path == MESSAGES:
        return usage["input_tokens"] + usage["cache_read_input_tokens"], usage["cache_read_input_tokens"]
    name = "input" if path == RESPONSES else "prompt"
    return usage[f"{name}_tokens"], usage[f"{name}_tokens_details"]["cached_tokens"]
