"""Cutting a graph into more pieces than there are clusters, and putting them together again."""

import numpy as np

from ctrlfast._clustering import shape, spectral
from ctrlfast._clustering.coding import CodingLength
from ctrlfast._clustering.sample import Coordinates
from ctrlfast._clustering.search import Graph, Partition
from ctrlfast._data.rows import class_members

_ROWS_PER_PIECE = 20
# The shares of rows that must lie in clusters with a clear rank, before and after merging.
_CLEAR_PIECES = 0.25
_CLEAR_CLUSTERS = 0.8
# In units of the noise of all rows: the precision that compares fine cuts, and the finest of all.
_FINE = 0.1
_FINEST = 1e-3
# In two or three columns any wedge has a clear rank, but more variance than this across it.
_THIN = 0.005
# What each cluster beyond the eigenvalues' count must save.
_NATS_TO_OVERRULE = 100


def reassemble(
    best: Partition, built: list[Graph], coder: CodingLength, k: int | None, eps_sq: float | None
) -> Partition:
    """`best`, unless cutting a graph finely and merging the pieces gives better subspaces.

    A subspace of low rank is a long, thin part of a graph, and may be cheaper to cut in two than
    two of high rank are to part. The pieces also show the noise where the subspaces fill the space,
    so that the spectrum of all rows does not. Rows that form no clear subspaces are left alone.
    """
    n = len(best.labels)
    count = min(len(best.graph.spectrum.values) - (not k), n // _ROWS_PER_PIECE)
    if count <= best.labels.max() + 1:
        return best
    # Noise is measured where it is coded, since the leading directions hold more than the rest.
    Z, noise = coder.Z, coder.Z.noise
    # Outliers are so dear to code that they would win a cluster.
    kept = np.concatenate([shape.typical(Z, own) for _, own in class_members(best.labels)])
    coder, cuts = coder.on(kept), [spectral.cut(each.spectrum, count)[kept] for each in built]
    finest = np.argmin([coder.length(cut, coder.precision(_FINE * noise)) for cut in cuts])
    pieces = np.unique_inverse(cuts[finest]).inverse_indices
    share, levels = _noise_levels(coder.Z, pieces)
    if share < _CLEAR_PIECES:
        return best

    level = np.quantile(levels, 0.9)
    # A small piece of a subspace of high rank passes its thinner directions off as noise.
    share, levels = _noise_levels(coder.Z, best.labels[kept])
    if share >= _CLEAR_CLUSTERS:
        level = min(level, np.quantile(levels, 0.9))
    eps_sq = eps_sq or coder.precision(max(level, _FINEST * noise))
    merged = coder.refine(coder.merge(pieces, eps_sq, k or 1, k or count))
    source, coarse = built[int(finest)], np.unique_inverse(best.labels[kept])[1]
    if not k:
        coarse = coder.merge(coarse, eps_sq, 1, count)
        margin = _NATS_TO_OVERRULE * max(merged.max() - coarse.max(), 0)
        if coder.cost(coarse, eps_sq) <= coder.cost(merged, eps_sq) + margin:
            source, merged = best.graph, coarse
    share, levels = _noise_levels(coder.Z, merged)
    if k:
        shorter = coder.length(merged, eps_sq) < coder.length(coarse, eps_sq)
        better = shorter and len(levels) == k == merged.max() + 1
    else:
        better = share >= _CLEAR_CLUSTERS
    labels = np.full(n, -1)
    labels[kept] = merged
    return Partition(source, labels) if better else best


def _noise_levels(Z: Coordinates, labels: np.ndarray) -> tuple[float, list[float]]:
    """The share of rows in clusters with a clear rank, and the noise variance of each of those."""
    rows, levels = 0, []
    for _, members in class_members(labels):
        own = shape.describe(Z, members)
        # Unit rows vary little along their mean, which does not make a blob a subspace.
        full = (own.rank or 0) >= 0.9 * (Z.rows.shape[1] - 1)
        blob = full and np.linalg.norm(Z.rows[members].mean(axis=0)) > 0.2
        # A rank counts only if enough rows vouch for it.
        if own.rank and 2 * own.rank < len(own.members) and not blob:
            rows += len(members)
            levels.append(own.variances[own.rank :].sum() / max(Z.rows.shape[1] - own.rank, 1))
    return rows / len(labels), levels


def are_subspaces(coder: CodingLength, labels: np.ndarray) -> bool:
    """Whether most rows lie in thin clusters with a clear rank. The label -1 is left out."""
    share, levels = _noise_levels(coder.on(labels >= 0).Z, labels[labels >= 0])
    return share >= _CLEAR_CLUSTERS and bool(np.median(levels) < _THIN)
