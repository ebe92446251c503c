"""The built-in drafting methods."""
