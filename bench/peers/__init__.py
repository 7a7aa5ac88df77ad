"""Other attention libraries, which the kernels' benchmarks time beside attnd."""
