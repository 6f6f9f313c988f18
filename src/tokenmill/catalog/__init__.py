"""The model file, which names the models of a server or a cluster."""
