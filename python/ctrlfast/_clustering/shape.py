"""The shape of one cluster: its typical rows, their spectrum, and where that ends."""

from typing import NamedTuple

import numpy as np

from ctrlfast._clustering.sample import Coordinates, gram, unit_rows

# A subspace ends where its variances fall by this factor, with at most this share of them to come.
_LEAST_DROP = 3
_MOST_NOISE = 0.25
# Variances below this share of the noise count as equal.
_NEGLIGIBLE = 0.03
# An outlier's squared Mahalanobis distance is this many times the median.
_OUTLYING = 4


class Shape(NamedTuple):
    """Rows, their principal variances and left singular vectors, and their rank if it is clear."""

    members: np.ndarray
    variances: np.ndarray
    left: np.ndarray
    edge: int | None

    @property
    def clear(self) -> bool:
        """Whether there is an edge, with enough rows to vouch for it."""
        return self.edge is not None and 2 * self.edge < len(self.members)


def typical(Z: Coordinates, members: np.ndarray, noise: float) -> np.ndarray:
    """Those of a cluster's rows that are no outliers, at this variance of the noise."""
    squares, left = _principal(Z.rows[members])
    leverage = left**2 @ (squares / (squares + len(members) * noise))
    # Each row's distance from a Gaussian that is fitted without it.
    distances = leverage / np.maximum(1 - leverage, 1e-12)
    return members[distances <= _OUTLYING * np.median(distances)]


def describe(Z: Coordinates, members: np.ndarray) -> Shape:
    """The shape of `members` about their mean, with outliers left out."""
    members = typical(Z, members, Z.noise)
    own = Z.rows[members]
    squares, left = _principal(own - own.mean(axis=0))
    variances = squares / len(own)
    # The coordinates leave out directions that no row has, and a subspace may end there.
    spectrum = np.append(variances, [0] * Z.thin)[: len(own) - 1]
    return Shape(members, variances, left, _edge(spectrum, max(own.shape), Z.noise))


def _principal(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The squared singular values, largest first, and the left singular vectors."""
    tall = len(rows) > rows.shape[1]
    squares, vectors = np.linalg.eigh(gram(rows.T if tall else rows))
    squares, vectors = np.maximum(squares[::-1], 0), vectors[:, ::-1]
    return squares, unit_rows((rows @ vectors).T).T if tall else vectors


def _edge(variances: np.ndarray, longer_side: int, noise: float) -> int | None:
    """The last place where a spectrum drops sharply and then lies flat."""
    levels, left = variances + _NEGLIGIBLE * noise, np.arange(len(variances), 0, -1)
    rest = np.cumsum(variances[::-1])[::-1]
    # Twice the largest variance that noise alone would give, by the Marchenko-Pastur law.
    reach = 2 * (1 + np.sqrt(left / (left + max(longer_side - len(levels), 0)))) ** 2
    flat = levels <= reach * (rest / left + _NEGLIGIBLE * noise)
    quiet = flat & (rest <= _MOST_NOISE * variances.sum())
    ends = np.flatnonzero((levels[:-1] >= _LEAST_DROP * levels[1:]) & quiet[1:])
    return int(ends[-1]) + 1 if len(ends) else None
