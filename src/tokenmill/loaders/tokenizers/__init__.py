"""Tokenizers, from the files or the token lists that models come with."""
