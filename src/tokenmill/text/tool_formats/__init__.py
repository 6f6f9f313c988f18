"""How models write calls of tools: one description feeds the grammar and the parser."""
