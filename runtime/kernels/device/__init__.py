"""The fused kernels for accelerators."""
