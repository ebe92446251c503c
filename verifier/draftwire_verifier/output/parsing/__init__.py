"""Tool calls and reasoning: how they go into a prompt, are held to a grammar, and are read from an answer."""
