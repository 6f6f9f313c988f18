"""Every operation in plain torch, and Triton kernels that take over on CUDA."""
