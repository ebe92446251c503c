"""Parses GGUF files: the header, an architecture's keys and the tokenizer."""
