"""The rules that give a spectrum a rank. They differ because they answer different questions.

`numerical_rank`  Which eigenvalues are more than rounding errors? It knows nothing of noise.
`first_gap`       Is this labelled class a subspace plus noise? A yes makes the encoder discard
                  all the rest, so the rule is strict, and stops where the rest first looks like
                  noise.
`last_gap`        Where does this cluster end? A cluster may still hold two subspaces, or one with
                  uneven variances, so its spectrum can drop several times. The last drop counts.
`energy_rank`     How many directions should a report draw? It must answer for any spectrum, with
                  or without a gap.

All take a spectrum with its largest value first.
"""

import numpy as np

from ctrlfast._arrays import Array

# Eigenvalues below this share of the largest are the rounding errors of float64 sums.
ROUNDING = 1e-13
# The factors by which eigenvalues fall at a gap of a class, and at one that needs no flat tail.
_GAP, _CLIFF = 4, 50
# A cluster's variances fall by this factor at its gap, with at most this share of them to come.
_LEAST_DROP, _MOST_NOISE = 3, 0.25
# Variances below this share of the noise count as equal.
_NEGLIGIBLE = 0.03
_ENERGY_KEPT = 0.95


def numerical_rank(values: Array, floor: float = ROUNDING) -> int:
    """How many eigenvalues are positive, and above the share `floor` of the largest."""
    return int((values > floor * abs(values[:1])).sum())


def noise_edge(aspect: np.ndarray | float) -> np.ndarray:
    """The largest eigenvalue of unit noise whose sides have this ratio (Marchenko and Pastur)."""
    return (1 + np.sqrt(aspect)) ** 2


def first_gap(values: np.ndarray, trace: float, n_rows: int, n_features: int) -> int | None:
    """The first p whose eigenvalue stands clear of a tail that looks like noise.

    `values` may be only the leading eigenvalues. `trace` is the sum of all.
    """
    full = min(n_rows, n_features)
    p = np.arange(1, min(full // 2, len(values) - 1) + 1)
    tail = trace - np.cumsum(values)[p - 1]
    aspect = (full - p) / (max(n_rows, n_features) - p)
    noise_like = values[p] <= 2 * tail / (full - p) * noise_edge(aspect)
    # Noise of uneven size, as in normalised rows, passes that edge, but still has many directions.
    # A lone large eigenvalue may be only the mean of data that has no subspace.
    cliff = (p > 1) & (values[p - 1] >= _CLIFF * values[p]) & (2 * values[p] <= tail)
    found = p[((values[p - 1] >= _GAP * values[p]) & noise_like) | cliff]
    return int(found[0]) if len(found) else None


def last_gap(variances: np.ndarray, longer_side: int, noise: float) -> int | None:
    """The last place where a whole spectrum drops sharply and then lies flat.

    `longer_side` is the larger dimension of the matrix of rows, and `noise` is a variance.
    """
    levels, left = variances + _NEGLIGIBLE * noise, np.arange(len(variances), 0, -1)
    rest = np.cumsum(variances[::-1])[::-1]
    reach = 2 * noise_edge(left / (left + max(longer_side - len(levels), 0)))
    flat = levels <= reach * (rest / left + _NEGLIGIBLE * noise)
    only_noise = flat & (rest <= _MOST_NOISE * variances.sum())
    ends = np.flatnonzero((levels[:-1] >= _LEAST_DROP * levels[1:]) & only_noise[1:])
    return int(ends[-1]) + 1 if len(ends) else None


def energy_rank(singular_values: np.ndarray) -> int:
    """How many leading singular values hold 95% of the energy."""
    energy = np.cumsum(singular_values**2)
    return int(np.searchsorted(energy, _ENERGY_KEPT * energy[-1])) + 1
