"""The `draftwire` command: the only place that knows both services. Private."""
