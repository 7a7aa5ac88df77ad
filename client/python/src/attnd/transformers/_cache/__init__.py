"""The caches that an attached model is given."""
