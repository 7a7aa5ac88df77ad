"""Decode steps through a server, as a model sees them."""
