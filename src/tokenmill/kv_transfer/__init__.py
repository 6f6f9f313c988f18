"""Disaggregated serving: one worker computes a prompt, and another one decodes.

The decoder reserves room and signs a ticket, which reaches a prefill worker by any way. That
worker connects to the decoder, learns the prompt and the pages that are wanted, and streams
them while it computes. The pages enter the decoder's prefix cache, where the request finds them.
So after any failure the request simply computes what is missing.
"""

from tokenmill.kv_transfer.worker import KvTransfer, PrefillOrder

__all__ = ["KvTransfer", "PrefillOrder"]
