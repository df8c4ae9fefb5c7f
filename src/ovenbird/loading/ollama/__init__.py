"""Models as Ollama publishes them: its store, its variants of GGUF, and its chat templates."""
