"""Keeps pages of the prefix cache beyond the device: in host memory, on disk and in Redis.

It also moves pages between a prefill worker's device and a decoder's.
"""
