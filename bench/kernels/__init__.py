"""The kernels against their baselines: `python -m bench.kernels`."""
