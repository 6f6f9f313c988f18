"""The HTTP server: each dialect's routes on top of a directory of models."""
