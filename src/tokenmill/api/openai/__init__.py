"""OpenAI's forms, which the Python API and the server's OpenAI routes share."""
