"""The CUDA backend: the ops as Triton kernels."""
