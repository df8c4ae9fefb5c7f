"""A regular package, so that the `tests` of llama.cpp's `gguf-py` cannot hide it when fixtures are made."""
