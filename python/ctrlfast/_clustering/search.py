"""Choosing among graphs, and among the partitions that they give."""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from scipy import sparse

from ctrlfast._clustering import graph, spectral
from ctrlfast._clustering.coding import Coder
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
# A nat per row of coding length counts as much as this many e-folds of the eigengap.
_LENGTH_WEIGHT = 0.5
_MORE_CUTS = 5


class Setting(NamedTuple):
    """What makes a graph."""

    ridge: float
    signed: bool
    n_neighbors: int


class Graph(NamedTuple):
    setting: Setting
    affinity: sparse.csr_array
    spectrum: spectral.Spectrum


class Partition(NamedTuple):
    """A cluster for each of a graph's rows, or -1 for an outlier."""

    graph: Graph
    labels: np.ndarray


def settings(
    Z: Coordinates, k: int | None, ridge: float | None, signed: bool | None, count: int | None
) -> list[Setting]:
    """The graphs to try. None leaves a choice open."""
    n, clusters = len(Z.rows), k or _GUESSED_CLUSTERS
    ridges = [_FIRST_RIDGE / clusters / 10**step for step in range(_MOST_RIDGES)]
    least = min(Z.noise / _BELOW_NOISE, ridges[1])
    ridges = [ridge] if ridge else [value for value in ridges if value >= least]
    most = max(2, n // (2 * (k or 2)))

    def kinds(value: float, sign: bool, usual: Sequence[int]) -> list[Setting]:
        counts = sorted({int(min(count or min(each, most), n - 1)) for each in usual})
        return [Setting(float(value), sign, each) for each in counts]

    tried = [setting for value in ridges for setting in kinds(value, bool(signed), _NEIGHBOURS)]
    # Rows that spread around the origin may form blobs, which plain cosines show best. Two of
    # them may lie on opposite sides, and only k tells those from one line.
    leading = Z.rows[:, 0]
    if signed is None and k and (Z.variances[0] < 0.5 or leading.min() < 0 < leading.max()):
        tried += kinds(ridge or 1, True, _BLOB_NEIGHBOURS)
    return tried


def graphs(
    Z: Coordinates, tried: Sequence[Setting], n_vectors: int, rng: np.random.Generator
) -> Iterator[Graph]:
    """The graph of each setting. Those with one ridge should come together."""
    longest = max(setting.n_neighbors for setting in tried)

    @functools.lru_cache(maxsize=1)
    def neighbours(ridge: float, signed: bool) -> graph.Neighbours:
        return graph.neighbours(Z, ridge, longest, signed=signed)

    for setting in tried:
        affinity = neighbours(setting.ridge, setting.signed).affinity(setting.n_neighbors)
        yield Graph(setting, affinity, spectral.least_eigenpairs(affinity, n_vectors, rng))


def judge(
    built: Graph, k: int, coder: Coder, eps_sq: float, rng: np.random.Generator
) -> tuple[float, Partition]:
    """A graph's better cut into k, and its merit: a wide eigengap and a short coding length."""
    cuts = [spectral.cut(built.spectrum, k), spectral.commute_cut(built.spectrum, k, rng)]
    lengths = [coder.length(labels, eps_sq) for labels in cuts]
    merit = math.log(built.spectrum.gap(k) + 1e-12) - _LENGTH_WEIGHT * min(lengths)
    return merit, Partition(built, cuts[np.argmin(lengths)])


def steadied(best: Partition, rng: np.random.Generator) -> np.ndarray:
    """The labels of `best` or, for blobs that blend, what several cuts of its graph agree on.

    There k-means has many minima of nearly one depth, and the deepest is no truer than the rest.
    """
    spectrum, k = best.graph.spectrum, best.labels.max() + 1
    if not best.graph.setting.signed or spectrum.gap(k) > 1:
        return best.labels
    cuts = [best.labels, spectral.cut(spectrum, k)]
    cuts += [spectral.commute_cut(spectrum, k, rng) for _ in range(_MORE_CUTS)]
    votes = np.hstack([np.eye(cut.max() + 1)[cut] / np.sqrt(np.bincount(cut)) for cut in cuts])
    return spectral.cut(spectrum._replace(vectors=np.linalg.svd(votes, full_matrices=False)[0]), k)
