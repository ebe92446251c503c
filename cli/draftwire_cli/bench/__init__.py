"""The `draftwire bench` command and its measurement."""
