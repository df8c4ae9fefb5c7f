"""The language model of Qwen3-VL with experts, from a GGUF file."""

from ovenbird.models.architecture import Architecture
from ovenbird.models.architectures.qwen3moe import build

ARCHITECTURE = Architecture("qwen3vlmoe", build, takes_deep_features=True)
