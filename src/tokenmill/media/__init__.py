"""Fetches, decodes and prepares pictures and recordings."""
