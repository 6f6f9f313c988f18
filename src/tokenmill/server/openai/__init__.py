"""The OpenAI dialect, with the routes that vLLM and MLC LLM add to it.

The Python API has the same forms, so the translation of completions is in `api/openai/`.
"""
