"""An OpenAI-compatible server over the public API."""
