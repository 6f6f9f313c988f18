"""Which models there are, with their settings: the model file and the local library."""
