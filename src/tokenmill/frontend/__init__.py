"""From a request to a prompt, and from tokens to events."""
