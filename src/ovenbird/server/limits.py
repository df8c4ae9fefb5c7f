"""The most that one request may ask for, besides the ranges of the settings. docs/server.md states each of these."""

BODY_BYTES = 64 << 20
UPLOAD_BYTES = 100 << 20
BLOB_BYTES = 1 << 40  # one file of a model, under --manage
MODEL_FILES = 1024
ALL_BODIES_BYTES = 512 << 20  # of the requests in progress together; uploads go to the disk
JSON_CONTAINERS = 100_000
JSON_KEYS = 500_000
JSON_VALUES = 2_000_000
BODY_IDLE_SECONDS = 60
READER_IDLE_SECONDS = 30  # for a client to take some of what is waiting for it
SOCKET_MESSAGE_BYTES = 16 << 20
SOCKET_IDLE_SECONDS = 300  # for a realtime session, which keeps its model loaded, to get an event
COPY_WAIT_SECONDS = 60  # for a model's file to be written to its end
ROOM_WAIT_SECONDS = 600  # for a busy model to finish, so that another can take its memory
SCHEMA_BYTES = 256 << 10
MESSAGES = 10_000
TOOLS = 512
CHOICES = 64  # `n` times the number of prompts
TOP_LOGPROBS = 20
LOGPROBS = 250_000  # in all the choices together, alternatives included
EMBEDDING_INPUTS = 2048
TOKENIZE_CHARACTERS = 4_000_000
KEPT_RESPONSES = 4096
KEPT_RESPONSE_BYTES = 64 << 20  # of them all, each with its whole conversation
CHARACTERS_PER_TOKEN = 64  # Text has about four.
