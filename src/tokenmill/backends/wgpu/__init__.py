"""Dense decoders in WGSL, on Vulkan and Metal."""
