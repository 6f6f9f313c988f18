"""The data and interfaces through which the higher layers meet."""
