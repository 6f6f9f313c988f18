"""The HTTP server: each dialect's routes on top of a registry of models."""
