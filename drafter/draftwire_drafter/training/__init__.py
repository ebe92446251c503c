"""Distils a prediction head from a native target's own answers."""
