"""Other servers' APIs over Ovenbird's public one.

    socket -> http/ -> a dialect's Request -> catalog -> generate() or embed() -> Engine

`openai`, `anthropic`, `ollama` and `llama` (llama-server) are the dialects. Each only translates, and knows nothing of
HTTP, so `batch` uses them too. `http` puts them on a socket, and `cluster` on Ray.
"""
