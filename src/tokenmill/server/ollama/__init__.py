"""Ollama's API, as a translation of chat completions, completions and embeddings."""
