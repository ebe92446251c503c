"""Saved draft state, in memory and on disk."""
