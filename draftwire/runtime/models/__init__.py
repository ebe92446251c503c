"""Targets and draft models: the native decoder, and the fall-back on transformers."""
