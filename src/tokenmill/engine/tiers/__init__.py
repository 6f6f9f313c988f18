"""Keeps pages of the prefix cache beyond the device: in host memory, on disk and in Redis."""
