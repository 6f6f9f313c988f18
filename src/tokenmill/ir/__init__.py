"""The operations that models are written in, and the tools that trace and rewrite them."""
