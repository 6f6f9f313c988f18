"""One file for each family, named after its `model_type`. Each ends in its `FAMILY`."""
