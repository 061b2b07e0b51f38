"""Choosing among graphs, and among the partitions that they give."""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from scipy import sparse

from ctrlfast._clustering import graph, shape, spectral
from ctrlfast._clustering.coding import Coder
from ctrlfast._clustering.sample import Coordinates
from ctrlfast._rows import class_members

_NEIGHBOURS = (6, 14, 32)
_MOST_RIDGES = 7
# The largest ridge, as a share of one cluster's energy. Past it no direction would be whitened.
_FIRST_RIDGE = 0.1
# Ridges stop this far below the noise, where they no longer change the graph.
_BELOW_NOISE = 30
# What the ridges are laid out for when the number of clusters is not known.
_GUESSED_CLUSTERS = 8
# A nat per row of coding length counts as much as this many e-folds of the eigengap.
_LENGTH_WEIGHT = 0.5
_ROWS_PER_PIECE = 20
# The shares of rows that must lie in clusters with a clear rank, before and after merging.
_CLEAR_PIECES = 0.5
_CLEAR_CLUSTERS = 0.8
# In units of the noise of all rows: the precision that compares fine cuts, and the finest of all.
_FINE = 0.1
_FINEST = 1e-3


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
    counts = sorted({min(count or min(usual, most), n - 1) for usual in _NEIGHBOURS})
    tried = [Setting(float(value), bool(signed), int(q)) for value in ridges for q in counts]
    # Centred data may hold two clusters on opposite sides. Only k tells them from one line.
    if signed is None and k and Z.rows[:, 0].min() < 0 < Z.rows[:, 0].max():
        tried.append(Setting(float(ridge or 1), True, int(counts[-1])))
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


def reassemble(
    best: Partition, built: Sequence[Graph], coder: Coder, k: int | None, eps_sq: float | None
) -> Partition:
    """`best`, unless cutting a graph finely and merging the pieces gives better subspaces.

    A subspace of low rank is a long, thin part of a graph, and may be cheaper to cut in two than
    two of high rank are to part. The pieces also show the noise where the subspaces fill the space,
    so that the spectrum of all rows does not. Rows that form no clear subspaces are left alone.
    """
    Z = coder.Z
    count = min(len(best.graph.spectrum.values) - (not k), len(Z.rows) // _ROWS_PER_PIECE)
    if count <= best.labels.max() + 1:
        return best
    fine = min(
        (Partition(each, spectral.cut(each.spectrum, count)) for each in built),
        key=lambda partition: coder.length(partition.labels, coder.precision(_FINE * Z.noise)),
    )
    share, levels = _noise_levels(Z, fine.labels)
    if share < _CLEAR_PIECES:
        return best
    eps_sq = eps_sq or coder.precision(max(np.quantile(levels, 0.9), _FINEST * Z.noise))
    labels = coder.regroup(coder.merge(fine.labels, eps_sq, k or 1, 0), eps_sq)
    labels = coder.refine(coder.merge(labels, eps_sq, k or 1, -np.inf if k else 0))
    if k and (
        labels.max() + 1 != k or coder.length(labels, eps_sq) >= coder.length(best.labels, eps_sq)
    ):
        return best
    return Partition(fine.graph, labels) if _noise_levels(Z, labels)[0] >= _CLEAR_CLUSTERS else best


def _noise_levels(Z: Coordinates, labels: np.ndarray) -> tuple[float, list[float]]:
    """The share of rows in clusters with a clear rank, and the noise variance of each of those."""
    rows, levels = 0, []
    for _, members in class_members(labels):
        own = shape.describe(Z, members)
        if own.edge and 2 * own.edge < len(own.members):
            rows += len(members)
            levels.append(own.variances[own.edge :].sum() / max(Z.rows.shape[1] - own.edge, 1))
    return rows / len(labels), levels
