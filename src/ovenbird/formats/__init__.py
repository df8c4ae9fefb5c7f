"""Files to named tensors and metadata."""
