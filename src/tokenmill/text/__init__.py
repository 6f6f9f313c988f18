"""From text to tokens and back: tokenizer, chat templates, streaming and stop strings."""
