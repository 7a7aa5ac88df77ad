"""Whole attention layers of a Llama-family or MLA model, run as fused steps."""
