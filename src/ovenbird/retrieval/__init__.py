"""Retrieval: embeddings, and scores that rank documents."""
