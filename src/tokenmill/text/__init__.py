"""From text to tokens and back: tokenizer, chat templates, grammars and reply parsers."""
