"""Choosing among graphs, and among the partitions that they give."""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from sklearn.metrics import adjusted_rand_score

from ctrlfast._clustering import graph, spectral
from ctrlfast._clustering.coding import CodingLength
from ctrlfast._clustering.sample import Coordinates

_NEIGHBOURS = (6, 14, 32)
_BLOB_NEIGHBOURS = (32, 64)
_MOST_RIDGES = 7
# The largest ridge, as a share of one cluster's energy. Past it no direction would be whitened.
_FIRST_RIDGE = 0.1
# Ridges stop this far below the noise, where they no longer change the graph.
_BELOW_NOISE = 30
# What the ridges are laid out for when the number of clusters is not known.
_GUESSED_CLUSTERS = 8
# The nats per row that a graph may spend on each e-fold of its eigengap.
_GAP_WEIGHT = 0.1
# Past this many clusters a graph is so dear that few are tried, and each is cut once.
MANY_CLUSTERS = 100


class GraphSetting(NamedTuple):
    """What makes a graph."""

    ridge: float
    signed: bool
    n_neighbors: int


class Graph(NamedTuple):
    setting: GraphSetting
    affinity: sparse.csr_array
    spectrum: spectral.Eigenpairs


class Partition(NamedTuple):
    """A cluster for each of a graph's rows, or -1 for an outlier."""

    graph: Graph
    labels: np.ndarray


def settings(
    Z: Coordinates, k: int | None, ridge: float | None, signed: bool | None, count: int | None
) -> list[GraphSetting]:
    """The graphs to try. None leaves a choice open."""
    n, clusters = len(Z.rows), k or _GUESSED_CLUSTERS
    ridges = [_FIRST_RIDGE / clusters / 10**step for step in range(_MOST_RIDGES)]
    least = min(Z.noise / _BELOW_NOISE, ridges[1])
    ridges = [ridge] if ridge else [value for value in ridges if value >= least]
    most = max(2, n // (2 * (k or 2)))

    def kinds(value: float, sign: bool, usual: Sequence[int]) -> list[GraphSetting]:
        counts = sorted({int(min(count or min(each, most), n - 1)) for each in usual})
        return [GraphSetting(float(value), sign, each) for each in counts]

    if clusters > MANY_CLUSTERS:
        return [kinds(value, bool(signed), _NEIGHBOURS[:1])[0] for value in ridges[:3]]
    tried = [setting for value in ridges for setting in kinds(value, bool(signed), _NEIGHBOURS)]
    # Rows that spread around the origin may form blobs, which plain cosines show best. Two of
    # them may lie on opposite sides, and only k tells those from one line.
    leading = Z.rows[:, 0]
    if signed is None and k and (Z.variances[0] < 0.5 or leading.min() < 0 < leading.max()):
        tried += kinds(ridge or 1, True, _BLOB_NEIGHBOURS)
    return tried


def graphs(
    Z: Coordinates, tried: Sequence[GraphSetting], n_vectors: int, seed: int, bar: Any
) -> Iterator[Graph]:
    """The graph of each setting, counted on `bar`. Those with one ridge should come together."""
    bar.total += len(tried)
    longest = max(setting.n_neighbors for setting in tried)

    @functools.lru_cache(maxsize=1)
    def neighbours(ridge: float, signed: bool) -> graph.Neighbours:
        return graph.neighbours(Z, ridge, longest, signed=signed)

    for setting in tried:
        affinity = neighbours(setting.ridge, setting.signed).affinity(setting.n_neighbors)
        yield Graph(setting, affinity, spectral.least_eigenpairs(affinity, n_vectors, seed))
        bar.update()


def ranked_cuts(
    built: Sequence[Graph], k: int, coder: CodingLength, eps_sq: float, seed: int
) -> list[Partition]:
    """The graphs' cuts into k, best first: by coding length, less a little for a wide eigengap."""

    def cost(cut: Partition) -> float:
        gap = cut.graph.spectrum.gap(k)
        return coder.length(cut.labels, eps_sq) - _GAP_WEIGHT * math.log(gap + 1e-12)

    cuts = [Partition(each, spectral.cut(each.spectrum, k)) for each in built]
    if k <= MANY_CLUSTERS:
        cuts += [Partition(each, spectral.commute_cut(each.spectrum, k, seed)) for each in built]
    return sorted(cuts, key=cost)


def eigenvalue_scores(built: Sequence[Graph], most: int) -> dict[int, float]:
    """For each k from 2 to `most`, the furthest that any graph's eigenvalues jump after k."""
    jumps = np.max([each.spectrum.jumps() for each in built], axis=0)[2 : most + 1]
    return dict(enumerate(jumps.tolist(), 2))


def modularity_scores(built: Sequence[Graph], most: int) -> dict[int, float]:
    """For each k from 2 to `most`, how good a cut into k is, and how well the graphs agree on it.

    The three graphs with the widest eigengap at k are cut. The score is the first cut's modularity
    on the sum of all graphs, times its mean adjusted Rand index with the others.
    """
    total, scores = sum(each.affinity for each in built), {}
    for k in range(2, most + 1):
        widest = sorted(built, key=lambda each: -each.spectrum.gap(k))[:3]
        first, *others = (spectral.cut(each.spectrum, k) for each in widest)
        agreement = np.mean([adjusted_rand_score(first, each) for each in others] or 1)
        scores[k] = float(modularity(total, first) * agreement)
    return scores


def modularity(affinity: Any, labels: np.ndarray) -> float:
    """The share of a graph's weight within clusters, less the share that chance would put there."""
    edges = (affinity / affinity.sum()).tocoo()
    within = edges.data @ (labels[edges.row] == labels[edges.col])
    return within - (np.bincount(labels[edges.row], edges.data) ** 2).sum()
