"""Fetches, decodes and prepares images."""
