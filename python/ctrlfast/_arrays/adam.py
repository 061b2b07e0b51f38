"""Adam's update, for NumPy and CuPy arrays."""

from ctrlfast._arrays import Array, namespace

BETA1, BETA2, EPSILON = 0.9, 0.999, 1e-8


def adam_move(first: Array, second: Array, gradient: Array, squared: Array, step: int) -> Array:
    """Update Adam's moments in place, and return its move along `gradient` at a rate of 1."""
    first *= BETA1
    first += (1 - BETA1) * gradient
    second *= BETA2
    second += (1 - BETA2) * squared
    return first / (1 - BETA1**step) / (namespace(first).sqrt(second / (1 - BETA2**step)) + EPSILON)
