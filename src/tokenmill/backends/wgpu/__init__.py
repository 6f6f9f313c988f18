"""The WebGPU back end, whose WGSL kernels run on Vulkan, Metal and Direct3D 12."""
