"""The most that one request may ask for. docs/server.md states each of these."""

BODY_BYTES = 16 << 20
UPLOAD_BYTES = 100 << 20
BODY_IDLE_SECONDS = 60
SCHEMA_BYTES = 256 << 10
MESSAGES = 10_000
TOOLS = 512
CHOICES = 64  # `n` times the number of prompts
STOP_STRINGS = 64
TOP_LOGPROBS = 20
EMBEDDING_INPUTS = 2048
TOKENIZE_CHARACTERS = 4_000_000
CHARACTERS_PER_TOKEN = 64  # Text has about four.
