"""The formats that probing cannot derive, because a model writes more than its template shows.

Harmony is known by its headers. Any other is chosen only if it reads back what the template renders, or if the
template renders no calls at all. To add one, add a record here and a template to `STYLES` in tests/chat/styles.py.
"""

from dataclasses import replace

from ovenbird.chat.formats.format import CallFormat, Format, PythonArguments, Tags
from ovenbird.chat.formats.markers import COUNT, FIELDS, NAME, WORD

THINK = Tags("<think>", "</think>")
REASONING = (THINK, Tags("[THINK]", "[/THINK]"), Tags("<|channel>thought", "<channel|>"))
# Hunyuan writes these around its answer, and its template takes them out of earlier turns.
ANSWER = (Tags("<answer>\n", "\n</answer>"), Tags("<answer>", "</answer>"))

_OBJECT = CallFormat(head=f'{{"name": "{NAME}", "arguments": ', tail="}", keys=("name", "arguments"))

HERMES = replace(_OBJECT, opener="<tool_call>\n", separator="\n</tool_call>\n<tool_call>\n", closer="\n</tool_call>")
GRANITE3 = replace(_OBJECT, opener="<|tool_call|>[", separator=", ", closer="]")
LFM2 = CallFormat(
    opener="<|tool_call_start|>[", arguments=PythonArguments(), separator=", ", closer="]<|tool_call_end|>"
)
KIMI_K2 = CallFormat(
    opener="<|tool_calls_section_begin|><|tool_call_begin|>functions.",
    head=f"{NAME}:{COUNT}<|tool_call_argument_begin|>",
    separator="<|tool_call_end|><|tool_call_begin|>functions.",
    closer="<|tool_call_end|><|tool_calls_section_end|>",
)
# For templates that list tools but leave calls to the model. The first is taught to those that know no tools.
UNRENDERED_CALLS = (HERMES, GRANITE3, LFM2, KIMI_K2)

# The first line of GLM-4's turn is the name of a tool, or empty. It has a role of its own for what tools return.
GLM4 = Format(content=(Tags("\n", ""),), calls=(CallFormat(head=f"{NAME}\n"),))
GLM4_ROLE = "<|observation|>"

_LLAMA3 = CallFormat(head=f'{{"name": "{NAME}", "parameters": ', tail="}", separator="; ", keys=("name", "parameters"))
LLAMA3 = Format(calls=(_LLAMA3, replace(_LLAMA3, opener="<|python_tag|>")))

# Llama 4 writes JSON or Python, as its system message asks, and may put either between two tags.
_LLAMA4 = CallFormat(opener="[", arguments=PythonArguments(), separator=", ", closer="]")
LLAMA4 = Format(
    calls=(
        _LLAMA3,
        replace(_LLAMA3, opener="<|python_start|><|python_end|>", separator=""),
        replace(_LLAMA3, opener="<|python_start|>", closer="<|python_end|>"),
        _LLAMA4,
        replace(_LLAMA4, opener="<|python_start|>[", closer="]<|python_end|>"),
    )
)

_MISTRAL = CallFormat(opener="[TOOL_CALLS]", head=f"{NAME}[ARGS]", separator="[TOOL_CALLS]")
MISTRAL = Format(calls=(_MISTRAL, replace(_MISTRAL, head=f"{NAME}[CALL_ID]{WORD}[ARGS]")))

# A header has a channel, and may have a content type. A call's has a recipient too, before the channel or after it.
# The tools that gpt-oss was trained with, such as `python`, are outside the namespace `functions`.
_MESSAGE = f"{FIELDS}<|message|>"
_BEFORE_RECIPIENT = ("", "<|channel|>commentary", "<|channel|>analysis", "<|channel|>final")
HARMONY = Format(
    reasoning=Tags(f"<|channel|>analysis{_MESSAGE}", "<|end|>"),
    content=(Tags(f"<|channel|>final{_MESSAGE}", "<|end|>"), Tags(f"<|channel|>commentary{_MESSAGE}", "<|end|>")),
    calls=(
        CallFormat(opener="<|channel|>commentary to=functions.", head=f"{NAME} <|constrain|>json<|message|>"),
        *(
            CallFormat(opener=f"{channel} to={namespace}", head=NAME + _MESSAGE)
            for namespace in ("functions.", "")
            for channel in _BEFORE_RECIPIENT
        ),
    ),
    joint="<|start|>assistant",
)

FORMATS = (HARMONY, LLAMA3, LLAMA4, MISTRAL)
