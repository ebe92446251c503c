"""The ops as C kernels."""
