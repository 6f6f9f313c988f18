"""Storage, processes, progress and the hardware: all that differs between platforms."""
