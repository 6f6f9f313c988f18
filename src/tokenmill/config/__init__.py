"""Every option, declared once. `--help` imports this package, so it loads pydantic on demand."""
