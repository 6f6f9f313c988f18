"""Tensor parallelism: one process a rank, each with its shard of every large matrix."""
