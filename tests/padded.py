"""Padded batches, and what each rate must give for them: the rows dropped and scaled by hand."""

import math

import numpy as np

import svd_oracle as oracle

K, EPS_SQ = 3, 0.5

# From each input's rows and labels, to the value and a gradient for each input.
ORACLES = {
    "coding_rate": lambda Z, y: oracle.rate(Z, EPS_SQ),
    "class_rates": lambda Z, y: oracle.class_rates(Z, y, K, EPS_SQ),
    "rate_reduction": lambda Z, y: reduction(Z, y),
    "rate_distance": lambda Z, y, W, v: oracle.distance(Z, W, y, v, K, EPS_SQ),
    "ctrl_objective": lambda Z, y, W, v: objective(Z, y, W, v),
}
PAIRED = ("rate_distance", "ctrl_objective")


def reduction(Z, y):
    return oracle.reduction(Z, y, K, EPS_SQ) if len(y) else (0.0, Z)


def objective(Z, y, W, v):
    value, (first, second) = oracle.distance(Z, W, y, v, K, EPS_SQ)
    (a, by_first), (b, by_second) = reduction(Z, y), reduction(W, v)
    return value + a + b, (first + by_first, second + by_second)


def norms_of(Z):
    return np.array([max(math.hypot(*row), 1e-12) for row in Z]).reshape(-1, 1)


def project(Z, gradient):
    """A gradient at the normalised rows of Z, as one at Z."""
    norms = norms_of(Z)
    U = np.where(norms > 1e-12, Z / norms, 0)
    return (gradient - (U * gradient).sum(1, keepdims=True) * U) / norms


def expected(name, rows, y, masks, normalize):
    """The values (batch, ...) and a tuple of gradients, for a list of inputs (batch, n, d)."""
    rows = [Z.astype(np.float64) for Z in rows]
    values, gradients = [], [np.zeros(Z.shape) for Z in rows]
    for b in range(len(rows[0])):
        keeps = [
            np.broadcast_to(True if m is None else m, rows[0].shape[:2])[b] != 0 for m in masks
        ]
        kept = [Z[b][keep] for Z, keep in zip(rows, keeps, strict=True)]
        labels = [np.broadcast_to(y, rows[0].shape[:2])[b][keep] for keep in keeps]
        units = [Z / norms_of(Z) if normalize else Z for Z in kept]
        value, found = ORACLES[name](*(x for pair in zip(units, labels, strict=True) for x in pair))
        values.append(value)
        for s, gradient in enumerate(found if name in PAIRED else [found]):
            gradients[s][b][keeps[s]] = project(kept[s], gradient) if normalize else gradient
    return np.array(values), tuple(gradients)


def expected_products(name, rows, y, masks, normalize, directions, step=1e-6):
    """The gradients' derivatives along `directions`, by central differences."""
    ahead, behind = (
        expected(
            name, [Z + h * V for Z, V in zip(rows, directions, strict=True)], y, masks, normalize
        )[1]
        for h in (np.float64(step), np.float64(-step))
    )
    return tuple((a - b) / (2 * step) for a, b in zip(ahead, behind, strict=True))


def batch(name, n, d, dtype=np.float32, seed=0):
    """Rows, labels and masks for four entries: whole, empty, short and scattered.

    A masked row holds NaN or Inf. Its label is -100 or huge, unless the other input keeps it.
    """
    random = np.random.default_rng([seed, n, d])
    rows, masks = [], []
    for _ in range(1 + (name in PAIRED)):
        mask = np.stack(
            [np.arange(n) < n, np.arange(n) < 0, np.arange(n) < 3, random.random(n) < 0.6]
        )
        Z = random.standard_normal((4, n, d)) * random.uniform(0.2, 3, (4, n, 1)) / d**0.5
        rows.append(
            np.where(mask[..., None], Z, random.choice([np.nan, np.inf], Z.shape)).astype(dtype)
        )
        masks.append(mask)
    y = np.where(np.any(masks, 0), random.integers(K, size=(4, n)), random.choice([-100, 2**30], n))
    y[0, :K] = range(K)
    return rows, y, masks


def arguments(name, rows, y, masks):
    """The arguments and keywords of the public function."""
    keywords = {"rate_distance": ("mask1", "mask2"), "ctrl_objective": ("mask", "mask_hat")}
    options = dict(zip(keywords.get(name, ["mask"]), masks, strict=True))
    return [*rows, *[y] * (name != "coding_rate")], options | {"eps_sq": EPS_SQ}
