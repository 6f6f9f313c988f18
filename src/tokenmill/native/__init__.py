"""Holds the compiled extension, `_native`."""
