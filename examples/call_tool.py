"""Let the model call a Python function: python examples/call_tool.py"""

import argparse
import json

from ovenbird import Engine


def multiply(a: int, b: int) -> int:
    return a * b


FACTOR = {"type": "integer", "minimum": 0, "maximum": 1_000_000}
PARAMETERS = {
    "type": "object",
    "properties": {"a": FACTOR, "b": FACTOR},
    "required": ["a", "b"],
    "additionalProperties": False,
}
TOOL = {
    "type": "function",
    "function": {"name": "multiply", "description": "Multiply a by b", "parameters": PARAMETERS},
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")

with Engine(parser.parse_args().model) as engine:
    session = engine.session(tools=[TOOL], temperature=0, max_tokens=60)
    session.add_message("user", "What is 1234 times 5678?")
    for call in session.predict(tool_choice="multiply").tool_calls:  # a grammar holds the arguments to the schema
        result = multiply(**json.loads(call.arguments))
        print(f"{call.name}({call.arguments}) = {result}")
        session.add_message("tool", str(result), tool_call_id=call.id)
    print(session.predict(tool_choice="none").text)
