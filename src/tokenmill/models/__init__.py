"""Model families: shared blocks, then one file for each family."""
