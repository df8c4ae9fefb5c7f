"""The options and settings as keyword arguments, for editors and type checkers.

`python -m tests.manual` writes these classes from the declarations in `base/options.py` and `settings.py`, and a test
fails when they differ. `None` stands for the default.
"""

from collections.abc import Callable, Mapping, Sequence
from os import PathLike
from typing import Any, Literal, TypedDict


class EngineOptions(TypedDict, total=False):
    """The options of `Engine`."""

    device: str | None
    """Where the model runs: cpu, gpu, gpu:NAME, reference (plain NumPy), openvino, or openvino:NAME."""
    context_length: int | None
    """The most tokens in a session, prompt and reply together."""
    cache_memory: int | None
    """The most bytes for all sessions' caches, taken as they are used."""
    cache_type: Literal["f16", "q8_0"] | None
    """Keep keys and values as f16 or, on cpu and gpu, as the smaller and inexact q8_0."""
    precision: Literal["f32", "bf16"] | None
    """With bf16, a processor that has bfloat16 may round activations to it, which is faster and less exact."""
    chunk_size: int | None
    """The most tokens in one step."""
    mmproj: str | PathLike[str] | None
    """The GGUF file with the model's vision and audio towers."""
    image_tokens: int | None
    """The most tokens for one picture. Fewer are faster, and see less."""
    threads: int | None
    """How many threads compute."""
    cache_dir: str | PathLike[str] | None
    """Where compiled code and converted models are kept."""
    disk_cache: int | None
    """The most bytes of computed prefixes to keep under cache_dir, encrypted; 0 is off."""
    quantize: str | None
    """For a checkpoint: convert its weights to this type, such as q8_0 or q4_0."""
    map_weights: bool | None
    """On cpu: keep packed weights under cache_dir and map them, so that processes share them."""
    mode: Literal["dynamic", "static", "stateful"] | None
    """OpenVINO only: dynamic, static or stateful."""
    offload_layers: int | None
    """On gpu or OpenVINO: this many layers run there, and the rest on cpu."""
    cpu_experts: bool | None
    """On gpu: a mixture's experts stay on cpu, and the rest moves."""
    requantize: Literal["q4_128", "q4_row", "q8_row"] | None
    """OpenVINO only: recode the weights for an NPU, with some loss, as q4_128, q4_row or q8_row."""
    device_properties: Mapping[str, Any] | None
    """OpenVINO only: properties for its plugin."""


class CallSettings(TypedDict, total=False):
    """The settings of one reply."""

    max_tokens: int | None
    """The most tokens in a reply; 0 only computes the prompt."""
    temperature: float | None
    """Higher is more varied; 0 always takes the likeliest token."""
    top_k: int | None
    """Keep this many of the likeliest tokens; 0 keeps all."""
    top_p: float | None
    """Keep the likeliest tokens that together reach this probability."""
    min_p: float | None
    """Keep the tokens with at least this share of the likeliest one's probability."""
    repeat_penalty: float | None
    """Above 1, makes the context's latest tokens less likely."""
    repeat_last_n: int | None
    """How many tokens repeat_penalty looks back; -1 is all."""
    presence_penalty: float | None
    """Taken once from the logit of each token that the reply has."""
    frequency_penalty: float | None
    """Taken from a token's logit each time that the reply has it."""
    logit_bias: Mapping[int, float] | Mapping[str, float] | None
    """Numbers to add to the logits of token ids; minus infinity forbids a token."""
    seed: int | None
    """The same seed gives the same reply."""
    stop: str | Sequence[str] | None
    """End the reply's text just before the first of these strings."""
    ignore_eos: bool | None
    """Go on past the model's end tokens and its own stop strings."""
    logprobs: int | None
    """Report each token's log-probability, with this many alternatives."""
    prompt_logprobs: int | None
    """The same for each token of the prompt."""
    json_schema: object | None
    """Answer with JSON that fits this schema."""
    regex: str | None
    """Answer with text that matches this pattern."""
    grammar: str | None
    """Answer with text in this GBNF or Lark grammar."""
    tools: Sequence[Mapping[str, Any] | Callable[..., Any]] | None
    """The functions that the model may call, in OpenAI's form."""
    tool_choice: str | Mapping[str, Any] | None
    """Whether the model must call a tool: auto, none, required, or one function."""
    parallel_tool_calls: bool | None
    """Allow several calls in one reply."""
    reasoning_budget: int | None
    """The most tokens of reasoning, after which the answer begins."""
    continue_final_message: bool | None
    """The last assistant message is the start of the reply."""
    template_options: Mapping[str, Any] | None
    """Variables for the chat template, such as enable_thinking."""
    parse_special: bool | None
    """Spellings of control tokens in messages become those tokens."""
    skip_special_tokens: bool | None
    """Leave every control token out of the reply's text."""


class SessionSettings(CallSettings, total=False):
    """The settings of a session."""

    lora: str | PathLike[str] | None
    """A LoRA adapter for the whole session: a GGUF file or a PEFT folder."""
    lora_scale: float | None
    """The adapter's strength."""
    overflow: Literal["error", "drop_oldest"] | None
    """What a session does when its context is full: error or drop_oldest."""
    cache_salt: str | None
    """Sessions with different salts share no prefix, in memory or on disk."""


class ScoreSettings(TypedDict, total=False):
    """Those of `score` and `choose`."""

    tools: Sequence[Mapping[str, Any] | Callable[..., Any]] | None
    """The functions that the model may call, in OpenAI's form."""
    continue_final_message: bool | None
    """The last assistant message is the start of the reply."""
    template_options: Mapping[str, Any] | None
    """Variables for the chat template, such as enable_thinking."""
    parse_special: bool | None
    """Spellings of control tokens in messages become those tokens."""
    lora: str | PathLike[str] | None
    """A LoRA adapter for the whole session: a GGUF file or a PEFT folder."""
    lora_scale: float | None
    """The adapter's strength."""
    cache_salt: str | None
    """Sessions with different salts share no prefix, in memory or on disk."""
