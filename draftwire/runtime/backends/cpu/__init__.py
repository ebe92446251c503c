"""The CPU backend: the ops as C kernels."""
