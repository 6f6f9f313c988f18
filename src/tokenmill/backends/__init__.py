"""The places where a traced model can run."""
