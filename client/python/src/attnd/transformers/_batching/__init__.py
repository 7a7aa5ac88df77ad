"""Continuous batching for an attached model: `generate_batch` and `transformers serve`."""
