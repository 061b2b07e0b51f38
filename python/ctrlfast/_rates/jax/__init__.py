"""The rates as differentiable JAX operators. `operator` is the way in."""
