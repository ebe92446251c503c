"""Stored tensors and their formats."""
