"""A server under large, long or excessive load."""
