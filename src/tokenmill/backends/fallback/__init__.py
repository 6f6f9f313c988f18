"""Runs architectures that have no native kernels through transformers."""
