"""Other libraries' tokenizer files, read into the terms of GGUF."""
