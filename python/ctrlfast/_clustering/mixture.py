"""The density that labels rows: per cluster a mean, a few principal directions, and even noise.

Each cluster is a Student t, because scaling a row to length 1 scales its noise too: short rows lie
further from their subspace than any Gaussian would allow.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from ctrlfast._arrays import Array, namespace, on_device
from ctrlfast._clustering import shape
from ctrlfast._clustering.sample import Coordinates, DistinctRows, polar, row_entries
from ctrlfast._data.rows import as_dense, class_members, spans, stack_rows
from ctrlfast._stats.rda import logsumexp

_DEGREES = 4
_SPECTRUM_KEPT = 128
_MOST_RANK_WITHOUT_GAP = 48
_THINNEST = 1e-4
_ENTRIES_AT_ONCE = 2**19
_LEAST_ROWS_AT_ONCE = 64
# For sparse rows, the means and components stay sparse past this many entries.
_MOST_DENSE_ENTRIES = 2**23
_FOLDS = 5
_HELD_OUT_ROWS = 400


class Mixture(NamedTuple):
    """Cluster j owns `ranks[j]` rows of `components` and of `variances`, in turn."""

    weights: np.ndarray
    means: Any
    ranks: np.ndarray
    components: Any
    variances: np.ndarray
    noise_variances: np.ndarray
    spectra: np.ndarray
    # What every row is divided by. None divides each by its own length.
    scale: float | None


def fit(
    drawn: DistinctRows, Z: Coordinates, labels: np.ndarray, scale: float | None, rank: int | None
) -> Mixture:
    """Fit to rows that have the coordinates Z once they are scaled. The label -1 is left out."""
    width, spanned = drawn.rows.shape[1], Z.rows.shape[1]
    parts, n_placed = [], np.count_nonzero(labels >= 0)
    for _, all_members in class_members(labels):
        members, variances, left, found = shape.describe(Z, all_members)
        above = int(np.clip((variances > Z.noise).sum(), 1, _MOST_RANK_WITHOUT_GAP))
        own = drawn.rows[members].astype(np.float64)
        if scale:
            own = sparse.diags_array(drawn.lengths[members] / scale) @ own
        mean, basis = _mean_and_basis(own, left[:, : rank or (0 if scale else found or above)])
        kept = basis.shape[0]
        beyond = (own**2).sum() / len(members) - (mean**2).sum() - variances[:kept].sum()
        # Only a subspace with a clear rank is trusted to be thinner than the noise of all rows.
        floor = Z.noise * spanned / width * (_THINNEST if found or scale else 1)
        level = max(beyond / max(width - kept, 1), floor)
        spectrum = np.pad(variances, (0, spanned))[: min(_SPECTRUM_KEPT, width, spanned + 1)] ** 0.5
        along = np.maximum(variances[:kept], level)
        parts.append((len(all_members) / n_placed, mean, kept, basis, along, level, spectrum))
    weights, means, ranks, bases, alongs, levels, spectra = zip(*parts, strict=True)
    stays_sparse = (
        sparse.issparse(drawn.rows) and (len(ranks) + sum(ranks)) * width > _MOST_DENSE_ENTRIES
    )
    stack: Any = (
        sparse.vstack if stays_sparse else lambda each: np.vstack(list(map(as_dense, each)))
    )
    shapes = np.array(ranks), stack(bases), np.concatenate(alongs), np.array(levels)
    return Mixture(np.array(weights), stack(means), *shapes, np.array(spectra), scale)


def _mean_and_basis(rows: Any, left: np.ndarray) -> tuple[Any, Any]:
    """The mean row, and orthonormal rows that span leftᵀ·rows. Sparse rows give sparse results."""
    if not sparse.issparse(rows):
        return rows.mean(axis=0, keepdims=True), np.linalg.qr((left.T @ rows).T)[0].T
    used, width = np.unique(rows.indices), rows.shape[1]
    own = rows[:, used]
    both = sparse.csr_array(np.vstack([own.mean(axis=0), np.linalg.qr(own.T @ left)[0].T]))
    both = sparse.csr_array((both.data, used[both.indices], both.indptr), (both.shape[0], width))
    return both[:1], both[1:]


def held_out_scores(
    drawn: DistinctRows, labels: np.ndarray, refit: Callable[..., Mixture], among: np.ndarray
) -> np.ndarray:
    """`score` of a few hundred rows, each under a mixture that `refit` makes without it.

    Only the positions in X that are `among` count, since other rows were drawn for fitting badly.
    """
    scores: list[float] = []
    for fold in range(_FOLDS):
        held = np.isin(drawn.indices, among[fold::_FOLDS])
        if len(scores) < _HELD_OUT_ROWS and held.any() and (labels[~held] >= 0).any():
            model = refit(np.where(held, -1, labels))
            scores.extend(score(drawn.rows[held], model, drawn.lengths[held]))
    return np.array(scores)


def _log_densities(X: Array, mixture: Mixture, factors: np.ndarray | None) -> Iterator[Array]:
    """For each block of X, (n, k) logarithms of each cluster's weight times its density.

    The `factors` multiply the rows. A zero row gets -inf.
    """
    weights, means, ranks, components, variances, levels, _, scale = mixture
    xp, width, owners = namespace(X), means.shape[1], np.repeat(np.arange(len(ranks)), ranks)
    members = owners[:, None] == np.arange(len(ranks))
    volumes = np.log(variances) @ members + (width - ranks) * np.log(levels)
    power = (_DEGREES + width) / 2
    constant = math.lgamma(power) - math.lgamma(_DEGREES / 2)
    constant -= width / 2 * math.log(_DEGREES * math.pi)
    constants = xp.asarray(np.log(weights) + constant - volumes / 2)
    centres = xp.asarray(as_dense(components @ means.T)[members])
    shares = xp.asarray(members * (1 - levels[owners] / variances)[:, None])
    energies, spreads = xp.asarray((means**2).sum(axis=1)), xp.asarray(_DEGREES * levels)
    if sparse.issparse(means) and not on_device(X):
        axes = sparse.vstack([components, means]).T.tocsr()
    else:
        axes = xp.asarray(np.vstack([as_dense(components), as_dense(means)]).T.copy())

    step = max(_LEAST_ROWS_AT_ONCE, _ENTRIES_AT_ONCE // (len(variances) + row_entries(X)))
    # Dask asks for the result of no rows, to learn its type.
    for span in spans(X.shape[0] or 1, step):
        rows, lengths = polar(X[span])
        products, sizes = as_dense(rows @ axes), 1
        if scale:
            # The cap keeps the square of an absurdly long row finite.
            factor = 1 if factors is None else factors[span]
            sizes = xp.minimum(lengths * factor / scale, 1e100)[:, None]
            products *= sizes
        along = products[:, : len(centres)] - centres
        along *= along
        # The Mahalanobis distance, squared and times the noise variance.
        distances = sizes**2 + energies - 2 * products[:, len(centres) :] - along @ shares
        densities = constants - power * xp.log1p(xp.maximum(distances, 0) / spreads)
        densities[lengths == 0] = -np.inf
        yield densities


def assign(X: Array, mixture: Mixture) -> Array:
    """Each row's likeliest cluster, or -1 for a zero row."""
    blocks = _log_densities(X, mixture, None)
    likeliest = (namespace(X).where(x[:, 0] > -np.inf, x.argmax(axis=1), -1) for x in blocks)
    return stack_rows(likeliest, X.shape[0])


def score(X: Array, mixture: Mixture, lengths: np.ndarray | None = None) -> Array:
    """Each row's log-density. With `lengths`, X holds only the rows' directions."""
    return stack_rows((logsumexp(x)[:, 0] for x in _log_densities(X, mixture, lengths)), X.shape[0])
