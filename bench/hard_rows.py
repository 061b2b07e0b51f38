"""Rows on which float32 does badly. Each family takes a generator, n, d and a rank."""

from collections.abc import Callable

import numpy as np
from numpy.random import Generator

_BLOCK = 64  # products that the kernels sum in one accumulator


def _low_rank(rng: Generator, n: int, d: int, rank: int) -> np.ndarray:
    return rng.standard_normal((n, rank)) @ rng.standard_normal((rank, d))


def _unit(rows: np.ndarray) -> np.ndarray:
    return rows / np.linalg.norm(rows, axis=1, keepdims=True)


def _runs(rng: Generator, n: int, d: int, rank: int) -> np.ndarray:
    return rng.standard_normal((rank, d))[np.sort(rng.integers(rank, size=n))]


def _nearly_equal_runs(rng: Generator, n: int, d: int, rank: int) -> np.ndarray:
    return _runs(rng, n, d, rank) * (1 + 10 ** rng.uniform(-7, -2) * rng.standard_normal((n, d)))


def _padded_with_copies(rng: Generator, n: int, d: int, rank: int) -> np.ndarray:
    real = min(n - 1, rng.choice([rank, d - 1, d, d + 1]))
    return _unit(rng.standard_normal((real + 1, d)))[np.minimum(np.arange(n), real)]


def _padded_with_zeros(rng: Generator, n: int, d: int, rank: int) -> np.ndarray:
    rows = (_runs if rng.random() < 0.5 else _collapsed)(rng, n, d, rank)
    return rows * (np.arange(n) % rng.integers(2, n + 1) < rng.integers(1, n + 1))[:, None]


def _signs(rng: Generator, n: int, d: int, rank: int) -> np.ndarray:
    """Every product has one size, so roundings add up."""
    columns = rng.integers(rank, size=d)
    if rng.random() < 0.5:
        columns.sort()
    return rng.choice([-1.0, 1.0], (n, rank))[:, columns]


def _nearly_signs(rng: Generator, n: int, d: int, rank: int) -> np.ndarray:
    """A few noisy columns make the gradient large, and leave the other roundings as they were."""
    noise = 10 ** rng.uniform(-4, -1) * rng.standard_normal((n, d)) * (rng.random(d) < 0.05)
    return _signs(rng, n, d, rank) + noise


def _levels(rng: Generator, n: int, d: int, rank: int) -> np.ndarray:
    """Signs with a few sizes of column, so the diagonal rounds otherwise than the rest."""
    return _signs(rng, n, d, rank) * rng.choice(rng.uniform(0.5, 2, rng.integers(2, 4)), d)


def _counts(rng: Generator, n: int, d: int, rank: int) -> np.ndarray:
    common = rng.integers(1, 4, (rank, d))[np.sort(rng.integers(rank, size=n))]
    return common + rng.poisson(10 ** rng.uniform(-3, 0), (n, d))


def _one_hot(rng: Generator, n: int, d: int, rank: int) -> np.ndarray:
    """Smoothed, as class probabilities are."""
    return np.eye(d)[np.sort(rng.integers(rank, size=n))] + 10 ** rng.uniform(-5, 0)


def _bfloat16(rng: Generator, n: int, d: int, rank: int) -> np.ndarray:
    rows = (_nearly_equal_runs if rng.random() < 0.5 else _collapsed)(rng, n, d, rank)
    return ((rows.astype(np.float32).view(np.uint32) + 0x8000) & 0xFFFF0000).view(np.float32)


def _graded_rows(rng: Generator, n: int, d: int, rank: int) -> np.ndarray:
    norms = 10 ** rng.uniform(-rng.uniform(1, 6), 0, (n, 1))
    orders = norms, np.sort(norms, axis=0), np.sort(norms, axis=0)[::-1]
    return _low_rank(rng, n, d, rank) * orders[rng.integers(3)]


def _graded_columns(rng: Generator, n: int, d: int, rank: int) -> np.ndarray:
    norms = np.logspace(0, -rng.uniform(0.5, 4), d)
    return _low_rank(rng, n, d, rank) * norms[:: rng.choice([-1, 1])]


def _graded_spectrum(rng: Generator, n: int, d: int, rank: int) -> np.ndarray:
    spectrum = np.logspace(0, -rng.uniform(1, 5), min(rank + 8, d))
    return rng.standard_normal((n, len(spectrum))) * spectrum @ rng.normal(size=(len(spectrum), d))


def _absorbed(rng: Generator, n: int, d: int, rank: int) -> np.ndarray:
    """The square of a small row is near the last place of the large one before it."""
    rows = (_signs if rng.random() < 0.5 else _low_rank)(rng, n, d, rank)
    return rows * np.where(np.arange(n) % _BLOCK, rng.uniform(1e-4, 4e-4), 1)[:, None]


def _absorbed_direction(rng: Generator, n: int, d: int, rank: int) -> np.ndarray:
    """The worst case: all that is absorbed lies in one direction, which the large rows lack."""
    signs = _signs(rng, n, (d + 1) // 2, rng.choice([rank, d]))
    large = 1.001 * np.hstack([signs, -signs])[:, :d]
    rows = np.where(np.arange(n)[:, None] % _BLOCK, rng.choice([0.999, 1.001]) * 2.0**-12, large)
    rows[-1] = 10 ** rng.uniform(-3, 0)  # gives that direction a share of the gradient
    return rows


def _absorbed_updates(rng: Generator, n: int, d: int, rank: int) -> np.ndarray:
    """The last two columns also absorb what each earlier pivot takes from them in the sweep.

    That is tuned to one α, at which the trace is about `trace`.
    """
    rows = np.zeros((n, d))
    rows[:, -2:] = _absorbed_direction(rng, n, 2, 1)
    blocks, trace = -(-n // _BLOCK), 10 ** rng.uniform(1.5, 2.7)
    update = rng.choice([1, 1 / 8, 1 / 16]) * 2.0 ** (np.floor(np.log2(trace / 2)) - 24)
    rows[-1, :-2] = np.sqrt(update) * 2 * blocks / trace / rows[-1, -1] * rng.uniform(0.9, 1.2)
    return rows


def _taking_turns(rng: Generator, n: int, d: int, rank: int) -> np.ndarray:
    """Rows of equal norm, each large in some columns and absorbed in the others."""
    groups = min(2 ** rng.integers(1, 6), d)
    is_large = np.arange(n)[:, None] % _BLOCK * groups // _BLOCK == np.arange(d) * groups // d
    large = 1.001 * np.sqrt(groups / _BLOCK) * (-1.0) ** np.arange(d)
    return np.where(is_large, large, 0.999 * 2.0**-12)


def _centered(rng: Generator, n: int, d: int, rank: int) -> np.ndarray:
    """One weak direction, which no diagonal entry of the inverse shows much of."""
    rows = _runs(rng, n, d, 4 * d)
    return rows - (1 - 10 ** rng.uniform(-3, -1)) * rows.mean(axis=1, keepdims=True)


def _offset(rng: Generator, n: int, d: int, rank: int) -> np.ndarray:
    return np.abs(_low_rank(rng, n, d, rank)) + 10 ** rng.uniform(0, 3)


def _triangular(rng: Generator, n: int, d: int, rank: int) -> np.ndarray:
    """Its pivots are all alike, and its smallest singular value is tiny."""
    triangle = np.eye(d) - np.triu(rng.uniform(0.5, 1.1, (d, d)), 1)
    return rng.standard_normal((n, d)) @ triangle


def _collapsed(rng: Generator, n: int, d: int, rank: int) -> np.ndarray:
    noise = 10 ** rng.uniform(-5, -1) * rng.standard_normal((n, d))
    return _unit(_low_rank(rng, n, d, rank) + noise)


FAMILIES: dict[str, Callable[[Generator, int, int, int], np.ndarray]] = {
    "low rank": _low_rank,
    "collapsed, with noise": _collapsed,
    "runs of equal rows": _runs,
    "runs of nearly equal rows": _nearly_equal_runs,
    "padded with copies": _padded_with_copies,
    "padded with zeros": _padded_with_zeros,
    "signs": _signs,
    "signs of a few sizes": _levels,
    "signs, with noisy columns": _nearly_signs,
    "counts": _counts,
    "rounded to bfloat16": _bfloat16,
    "graded rows": _graded_rows,
    "graded columns": _graded_columns,
    "graded spectrum": _graded_spectrum,
    "absorbed rows": _absorbed,
    "absorbed direction": _absorbed_direction,
    "absorbed updates": _absorbed_updates,
    "one-hot": _one_hot,
    "taking turns": _taking_turns,
    "centered": _centered,
    "large offset": _offset,
    "triangular": _triangular,
}
# These depend on their exact values, and so are not rescaled.
EXACT_FAMILIES = ("rounded to bfloat16", "absorbed direction", "absorbed updates", "taking turns")
