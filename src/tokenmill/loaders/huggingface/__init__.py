"""Folders as transformers saves them: plain or quantized models, adapters and draft heads."""
