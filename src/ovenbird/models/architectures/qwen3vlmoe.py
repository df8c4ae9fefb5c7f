"""The language model of Qwen3-VL with experts, from a GGUF file."""

from ovenbird.models.architectures.qwen3moe import build

__all__ = ["MODEL_TYPES", "build"]

MODEL_TYPES: dict[str, dict[str, object]] = {}
