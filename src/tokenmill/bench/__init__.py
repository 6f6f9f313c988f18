"""Puts load on an OpenAI-compatible server, and reports how it answers."""
