"""Attention over the keys that an indexer lists."""
