"""What a session holds, its LoRA adapter, and its file."""
