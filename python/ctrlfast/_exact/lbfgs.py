"""Limited-memory BFGS over NumPy or CuPy arrays. SciPy's would copy every iterate to the host."""

from collections import deque
from collections.abc import Callable

from ctrlfast._arrays import Array, namespace

_MEMORY = 12
_SUFFICIENT_DECREASE = 1e-4
_HALVINGS = 30


class Minimizer:
    """Keeps its curvature estimate between calls, for objectives that change a little."""

    def __init__(self) -> None:
        self._pairs: deque[tuple[Array, Array, float]] = deque(maxlen=_MEMORY)

    def run(
        self, function: Callable[[Array], tuple[float, Array]], x: Array, steps: int, gain: float
    ) -> Array:
        """Descend from x for `steps` steps, or until a step promises less than `gain`."""
        vdot = namespace(x).vdot
        value, gradient = function(x)
        for _ in range(steps):
            direction = self._direction(x, gradient)
            slope = float(vdot(gradient, direction))
            if not slope < -gain:
                break
            for _ in range(_HALVINGS):
                trial = x + direction
                new_value, new_gradient = function(trial)
                if new_value <= value + _SUFFICIENT_DECREASE * slope:
                    break
                direction, slope = direction / 2, slope / 2
            else:
                self._pairs.clear()
                break
            change = new_gradient - gradient
            if (curvature := float(vdot(direction, change))) > 0:
                self._pairs.append((direction, change, curvature))
            else:
                # Near a saddle the old pairs would keep the steps short.
                self._pairs.clear()
            x, value, gradient = trial, new_value, new_gradient
        return x

    def _direction(self, x: Array, gradient: Array) -> Array:
        xp = namespace(x)
        if not self._pairs:
            length = float(xp.linalg.norm(gradient))
            return gradient * (-0.1 * float(xp.linalg.norm(x)) / length if length else 0.0)
        direction = -gradient
        weights = []
        for step, change, curvature in reversed(self._pairs):
            weights.append(xp.vdot(step, direction) / curvature)
            direction -= weights[-1] * change
        _, change, curvature = self._pairs[-1]
        direction *= curvature / xp.vdot(change, change)
        for step, change, curvature in self._pairs:
            direction += (weights.pop() - xp.vdot(change, direction) / curvature) * step
        return direction
