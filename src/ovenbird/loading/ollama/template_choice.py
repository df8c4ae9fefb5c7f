"""Ollama's choice between a Modelfile's Go template and the Jinja template in the GGUF file.

The Go template wins unless the Jinja one can do more. Ollama judges that by the words in each, in
`shouldPreferChatTemplate` of its server/images.go, and the same words count here so that both write the same prompt.
"""

import re
from typing import NamedTuple

_JINJA_RESULTS = re.compile(r"""tool_response|tool_results|ipython|(role['"]\]|message\.role) == ['"]tool['"]""")
_JINJA_SPLITS_THOUGHT = re.compile(r"""content\.split\(['"]</think>['"]\)""")
_GO_ACTION = re.compile(r"\{\{(?!-?\s*/\*)(.*?)\}\}", re.DOTALL)
_GO_RESULTS = re.compile(r'eq \.Role "tool"|tool_response|TOOL_RESULTS')
_GO_THOUGHT_IN_TAGS = re.compile(r"\}\}\s*[^\s{][^{}]*\{\{-?\s*\.Thinking\s*-?\}\}\s*[^\s{]")


class _Abilities(NamedTuple):
    """With `round_trip`, a template writes earlier calls and their results as well as the list of tools."""

    capabilities: set[str]
    round_trip: bool


def prefers_jinja(jinja_source: str, go_source: str) -> bool:
    jinja = _of_jinja(jinja_source)
    go = _of_go(go_source)
    if len(jinja.capabilities) > len(go.capabilities):
        return jinja.round_trip or not go.round_trip
    return jinja.capabilities == go.capabilities and jinja.round_trip and not go.round_trip


def _of_jinja(source: str) -> _Abilities:
    has_both_tags = "<think>" in source and "</think>" in source
    splits = _JINJA_SPLITS_THOUGHT.search(source) and "reasoning_content" not in source and "<SPECIAL_12>" not in source
    signs = {"tools": "tools" in source or "tool_call" in source, "thinking": has_both_tags or splits}
    writes_calls = "tool_calls" in source or "assistant_tool_call" in source
    return _Abilities({name for name in signs if signs[name]}, writes_calls and bool(_JINJA_RESULTS.search(source)))


def _of_go(source: str) -> _Abilities:
    names = {name.lower() for action in _GO_ACTION.findall(source) for name in re.findall(r"\.(\w+)", action)}
    thinks = "messages" in names and _GO_THOUGHT_IN_TAGS.search(source)
    signs = {"tools": "tools" in names, "insert": "suffix" in names, "thinking": thinks}
    writes_calls = {"tools", "toolcalls"} <= names
    return _Abilities({name for name in signs if signs[name]}, writes_calls and bool(_GO_RESULTS.search(source)))
