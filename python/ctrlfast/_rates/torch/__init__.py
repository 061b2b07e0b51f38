"""The rates as differentiable PyTorch operators. `operator` is the way in."""
