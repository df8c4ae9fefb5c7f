"""What turns a checkpoint into the metadata and tensors of a GGUF file."""
