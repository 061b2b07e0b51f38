"""The shape of one cluster: its typical rows, their spectrum, and where that ends."""

from typing import NamedTuple

import numpy as np

from ctrlfast._clustering.sample import Coordinates
from ctrlfast._stats.eigen import leading_eigenpairs, unit_rows
from ctrlfast._stats.products import gram
from ctrlfast._stats.ranks import last_gap

# An outlier's squared Mahalanobis distance is this many times the median.
_OUTLYING = 4


class ClusterShape(NamedTuple):
    """Rows, their principal variances and left singular vectors, and their rank if it is clear."""

    members: np.ndarray
    variances: np.ndarray
    left: np.ndarray
    rank: int | None


def typical(Z: Coordinates, members: np.ndarray) -> np.ndarray:
    """Those of a cluster's rows that are no outliers."""
    squares, left = _principal(Z.rows[members])
    leverage = left**2 @ (squares / (squares + len(members) * Z.noise))
    # Each row's distance from a Gaussian that is fitted without it.
    distances = leverage / np.maximum(1 - leverage, 1e-12)
    return members[distances <= _OUTLYING * np.median(distances)]


def describe(Z: Coordinates, members: np.ndarray) -> ClusterShape:
    """The shape of `members` about their mean, with outliers left out."""
    members = typical(Z, members)
    own = Z.rows[members]
    squares, left = _principal(own - own.mean(axis=0))
    variances = squares / len(own)
    # The coordinates leave out directions that no row has, and a subspace may end there.
    spectrum = np.append(variances, [0] * Z.thin)[: len(own) - 1]
    return ClusterShape(members, variances, left, last_gap(spectrum, max(own.shape), Z.noise))


def _principal(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The squared singular values, largest first, and the left singular vectors."""
    tall = len(rows) > rows.shape[1]
    squares, vectors = leading_eigenpairs(gram(rows.T if tall else rows))
    return np.maximum(squares, 0), (unit_rows(vectors @ rows.T) if tall else vectors).T
