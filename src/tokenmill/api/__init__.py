"""The Python API: the public engines and their types."""
