"""Each module has `ENTRIES`: by name, a `Known` or `Published` tiny checkpoint of a family."""
