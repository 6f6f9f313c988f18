"""MLC LLM's model folders."""
