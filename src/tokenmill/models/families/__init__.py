"""One file for each family. Its `plan` functions turn a config into a model."""
