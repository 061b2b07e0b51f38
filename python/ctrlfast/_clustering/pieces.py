"""Cutting a graph into more pieces than there are clusters, and putting them together again."""

from collections.abc import Sequence

import numpy as np

from ctrlfast._clustering import shape, spectral
from ctrlfast._clustering.coding import Coder
from ctrlfast._clustering.sample import Coordinates
from ctrlfast._clustering.search import Graph, Partition
from ctrlfast._rows import class_members

_ROWS_PER_PIECE = 20
# The shares of rows that must lie in clusters with a clear rank, before and after merging.
_CLEAR_PIECES = 0.25
_CLEAR_CLUSTERS = 0.8
# In units of the noise of all rows: the precision that compares fine cuts, and the finest of all.
_FINE = 0.1
_FINEST = 1e-3


def reassemble(
    best: Partition, built: Sequence[Graph], coder: Coder, k: int | None, eps_sq: float | None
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
    kept, coder = _without_outliers(coder, best.labels, coder.Z.noise)
    noise = coder.Z.noise
    cuts = [np.unique_inverse(spectral.cut(each.spectrum, count)[kept])[1] for each in built]
    finest = int(np.argmin([coder.length(cut, coder.precision(_FINE * noise)) for cut in cuts]))
    share, levels = _noise_levels(coder.Z, cuts[finest])
    if share < _CLEAR_PIECES:
        return best

    level = np.quantile(levels, 0.9)
    # A small piece of a subspace of high rank passes its thinner directions off as noise.
    share, levels = _noise_levels(coder.Z, best.labels[kept])
    if share >= _CLEAR_CLUSTERS:
        level = min(level, np.quantile(levels, 0.9))
    eps_sq = eps_sq or coder.precision(max(level, _FINEST * noise))
    within, coder = _without_outliers(coder, cuts[finest], max(eps_sq / coder.width, _FINE * noise))
    kept, merged = kept[within], cuts[finest][within]
    merged = coder.regroup(coder.merge(merged, eps_sq, k or 1, count), eps_sq)
    merged = coder.refine(coder.merge(merged, eps_sq, k or 1, k or count))
    source, held = built[finest], np.unique_inverse(best.labels[kept])[1]
    if not k:
        held = coder.merge(held, eps_sq, 1, count)
        if coder.cost(held, eps_sq) <= coder.cost(merged, eps_sq):
            source, merged = best.graph, held
    share, levels = _noise_levels(coder.Z, merged)
    if k:
        shorter = coder.length(merged, eps_sq) < coder.length(held, eps_sq)
        better = shorter and len(levels) == k == merged.max() + 1
    else:
        better = share >= _CLEAR_CLUSTERS
    labels = np.full(n, -1)
    labels[kept] = merged
    return Partition(source, labels) if better else best


def _without_outliers(coder: Coder, labels: np.ndarray, noise: float) -> tuple[np.ndarray, Coder]:
    """The typical rows, and their coder. Outliers are so dear that they would win a cluster."""
    Z = coder.Z
    kept = np.concatenate([shape.typical(Z, own, noise) for _, own in class_members(labels)])
    return kept, Coder(Z._replace(rows=Z.rows[kept]), coder.backend)


def _noise_levels(Z: Coordinates, labels: np.ndarray) -> tuple[float, list[float]]:
    """The share of rows in clusters with a clear rank, and the noise variance of each of those."""
    rows, levels = 0, []
    for _, members in class_members(labels):
        own = shape.describe(Z, members)
        if own.edge and 2 * own.edge < len(own.members):
            rows += len(members)
            levels.append(own.variances[own.edge :].sum() / max(Z.rows.shape[1] - own.edge, 1))
    return rows / len(labels), levels
