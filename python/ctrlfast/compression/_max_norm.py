"""The ℓ₁ fit within the max-norm ball: C = UVᵀ, with every row of U and V of norm ≤ √R.

This ball is the paper's sum-of-squares set at degree 2. The ℓ₁ loss is approached through Huber
losses of falling threshold, each minimised by accelerated projected gradient.
"""

import math

import numpy as np

from ctrlfast._arrays import Array, namespace
from ctrlfast._stats.eigen import row_norms
from ctrlfast._util.progress import progress

STAGE_STEPS = 300
SEARCH_STEPS = 60
SEARCH_RADII = 40
# In medians. Gross outliers would otherwise raise the thresholds until the loss is a square.
SCALE_CAP = 3.0


def thresholds(last: float) -> list[float]:
    """1, 0.3, 0.1, 0.03, … down to `last`, as fractions of the data's root mean square."""
    ladder = [step * 10.0**-power for power in range(12) for step in (1.0, 0.3)]
    return [*(value for value in ladder if value > 1.01 * last), last]


def clip_rows(factor: Array, limit: float | Array) -> Array:
    return factor * (limit / namespace(factor).maximum(row_norms(factor), limit))


def typical_entry(X: Array) -> float:
    """The median size of the entries that are not zero. There must be some."""
    return float(namespace(X).median(abs(X[X != 0])))


def observed_scale(X: Array, mask: Array | None) -> float:
    """The root mean square of the observed entries of X, whose other entries are zero."""
    largest = float(abs(X).max())
    if largest == 0:
        return 0.0
    count = X.size if mask is None else int(mask.sum())
    scale = largest * math.sqrt(float(((X / largest) ** 2).sum()) / count)
    return min(scale, SCALE_CAP * typical_entry(X))


def fit_factors(
    X: Array, mask: Array | None, radius: float, width: int, last: float, steps: int = STAGE_STEPS
) -> tuple[Array, Array]:
    """U and V for the entries of X where `mask` holds, or all of them. The others must be zero.

    `last` is the last of the `thresholds`.
    """
    xp, (n_rows, n_features) = namespace(X), X.shape
    width, scale = min(width, *X.shape), observed_scale(X, mask)
    if scale == 0:
        return xp.zeros((n_rows, width)), xp.zeros((n_features, width))
    X, limit = X / scale, math.sqrt(radius / scale)
    share = 1.0 if mask is None else float(mask.mean())
    left, values, right = xp.linalg.svd(X / share, full_matrices=False)
    # U and V are kept as one array, since they take every step together.
    factors = xp.concatenate([left[:, :width], right[:width].T]) * xp.sqrt(values[:width])
    factors = clip_rows(0.1 * factors, limit)
    weights = None if mask is None else mask.astype(np.float64)
    for threshold in progress(thresholds(last), unit="stage"):
        factors = _descend(X, weights, factors, limit, threshold, steps)
    factors *= math.sqrt(scale)
    return factors[:n_rows], factors[n_rows:].copy()


def _descend(
    X: Array, mask: Array | None, factors: Array, limit: float, threshold: float, steps: int
) -> Array:
    xp, (n_rows, n_features) = namespace(X), X.shape
    # A row of U meets D entries and a row of V meets N, so their curvatures differ by that much.
    metric = xp.concatenate([xp.full((n_rows, 1), n_features), xp.full((n_features, 1), n_rows)])

    def huber(point: Array) -> tuple[float, Array]:
        residual = point[:n_rows] @ point[n_rows:].T
        residual -= X
        if mask is not None:
            residual *= mask
        slope = xp.clip(residual, -threshold, threshold)
        return float(xp.vdot(slope, residual) - xp.vdot(slope, slope) / 2), slope

    ahead, momentum, rate, best = factors, 1.0, 1.0, math.inf
    for _ in range(steps):
        loss, slope = huber(ahead)
        gradient = xp.concatenate([slope @ ahead[n_rows:], slope.T @ ahead[:n_rows]])
        rate *= 1.1
        while True:
            trial = clip_rows(ahead - rate * gradient / metric, limit)
            move, trial_loss = trial - ahead, huber(trial)[0]
            bound = loss + float(xp.vdot(move, gradient + metric * move / (2 * rate)))
            if trial_loss <= bound + 1e-12 * loss or rate < 1e-12:
                break
            rate /= 2
        if trial_loss >= best:
            if momentum == 1:
                break  # not even a plain step descends
            ahead, momentum = factors, 1.0
            continue
        following = (1 + math.sqrt(1 + 4 * momentum**2)) / 2
        ahead = trial + (momentum - 1) / following * (trial - factors)
        factors, momentum, best = trial, following, trial_loss
    return factors


def fit_rows(X: Array, V: Array, radius: float, last: float) -> Array:
    """For each row x, the u of norm ≤ √radius that minimises ‖x - Vu‖₁. Rows do not interact."""
    xp = namespace(X)
    U = xp.zeros((len(X), V.shape[1]))
    curvature = float(xp.linalg.eigvalsh(V.T @ V)[-1])
    if curvature <= 0:
        return U
    # No entry of the ball exceeds the radius, so a larger scale comes from outliers.
    scales = xp.minimum(row_norms(X) / math.sqrt(X.shape[1]), radius)
    descent = V / curvature
    for threshold in thresholds(last):
        ahead, age, high = U, xp.zeros((len(X), 1)), threshold * scales
        for _ in range(STAGE_STEPS):
            slope = xp.clip(ahead @ V.T - X, -high, high)
            trial = clip_rows(ahead - slope @ descent, math.sqrt(radius))
            # A row whose step opposes its momentum restarts.
            age = (age + 1) * (((ahead - trial) * (trial - U)).sum(axis=1, keepdims=True) <= 0)
            ahead, U = trial + age / (age + 3) * (trial - U), trial
    return U


def choose_radius(X: Array, width: int, rng: np.random.Generator) -> float:
    """The radius that best predicts a withheld tenth of the entries.

    Radii rise by factors of √2 from the typical entry. The search ends after two that do worse than
    the best, or that exceed every entry and do no better.
    """
    xp = namespace(X)
    if not X.any():
        return 1.0
    mask = xp.asarray(rng.permutation(X.size).reshape(X.shape) >= -(-X.size // 10))
    typical, largest = typical_entry(X), float(abs(X).max())
    best_radius, best_error, misses = typical, math.inf, 0
    for step in range(SEARCH_RADII):
        radius = typical * 2 ** (step / 2)
        U, V = fit_factors(X * mask, mask, radius, width, 0.1, SEARCH_STEPS)
        error = float(abs(U @ V.T - X)[~mask].mean())
        # Outliers swell every error alike, and must not hide a gain on the other entries.
        margin = 0.02 * min(error, typical)
        if error < best_error - margin:
            best_radius, best_error, misses = radius, error, 0
        elif error > best_error + margin or radius > largest:
            misses += 1
        if misses == 2:
            break
    return best_radius
