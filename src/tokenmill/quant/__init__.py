"""Weight formats, their reference dequantizers, and the quantizer."""
