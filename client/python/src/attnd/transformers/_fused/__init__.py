"""Whole attention layers of a Llama-family model, run as fused steps."""
