"""Turns NumPy's and PyTorch's tensors into messages and back."""
