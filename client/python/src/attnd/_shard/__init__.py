"""One cache over several servers."""
