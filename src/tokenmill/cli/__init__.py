"""The `tokenmill` command: one file for each subcommand."""
