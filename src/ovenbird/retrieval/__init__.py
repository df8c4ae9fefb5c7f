"""Retrieval: embeddings, scores that rank documents or continuations, and labels."""
