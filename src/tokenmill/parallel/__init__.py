"""Tensor and pipeline parallelism: one process a rank, each with its own part of the model."""
