"""Tokenizers, chat templates and the filters that turn sampled tokens into a reply."""
