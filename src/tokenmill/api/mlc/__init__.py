"""The forms that exist only so that programs for MLC LLM keep working."""
