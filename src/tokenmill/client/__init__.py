"""A typed client for managing a server or a cluster, and for predicting with its models."""
