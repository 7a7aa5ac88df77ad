"""Run these from the root of a checkout or a bundle, as in `python -m bench.kernels.prefill`."""
