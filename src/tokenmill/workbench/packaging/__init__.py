"""Writes packages: models that the C library and the browser runtime run without Python."""
