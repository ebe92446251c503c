"""The prefix cache of both services: a radix tree of checkpoints in memory, and a second tier on disk."""
