"""The bounds on a request, for every way of making one. docs/python-api.md lists them."""

MAX_CHOICES = 128
"""`n`"""
MAX_SEQUENCES = 1024
"""Prompts times `n`, in one request."""
MAX_TOP_LOGPROBS = 20
MAX_STOPS = 64
MAX_STOP_LENGTH = 1024
MAX_LOGIT_BIASES = 16384
MAX_MESSAGES = 8192
MAX_PROMPT_CHARACTERS = 16_000_000
