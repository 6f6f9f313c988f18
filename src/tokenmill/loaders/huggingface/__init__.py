"""Folders as transformers saves them: plain, GPTQ, AWQ, compressed-tensors and FP8."""
