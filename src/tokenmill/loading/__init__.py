"""From a name and settings to a running model: resolve, describe, size, open."""
