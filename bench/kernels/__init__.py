"""The speed and the error of kernels."""
