"""Choosing among graphs, and among the partitions that they give."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from scipy import sparse

from ctrlfast._clustering import graph, spectral
from ctrlfast._clustering.coding import Coder
from ctrlfast._clustering.sample import Coordinates

_NEIGHBOURS = (6, 14, 32)
_MOST_RIDGES = 7
# The largest ridge, as a share of one cluster's energy. Past it no direction would be whitened.
_FIRST_RIDGE = 0.1
# Ridges stop this far below the noise, where they no longer change the graph.
_BELOW_NOISE = 30
# A nat per row of coding length counts as much as this many e-folds of the eigengap.
_LENGTH_WEIGHT = 0.5
# What the ridges and neighbours are laid out for when the number of clusters is not known.
_GUESSED_CLUSTERS = 8


class Setting(NamedTuple):
    """What makes a graph."""

    ridge: float
    signed: bool
    n_neighbors: int


class Candidate(NamedTuple):
    """A partition, the graph that it came from, and what speaks for it."""

    setting: Setting
    affinity: sparse.csr_array
    labels: np.ndarray
    gap: float
    length: float

    @property
    def merit(self) -> float:
        return math.log(self.gap + 1e-12) - _LENGTH_WEIGHT * self.length


def settings(
    Z: Coordinates, k: int | None, ridge: float | None, signed: bool | None, count: int | None
) -> list[Setting]:
    """The graphs to try. None leaves a choice open."""
    n, clusters = len(Z.rows), k or _GUESSED_CLUSTERS
    ridges = [_FIRST_RIDGE / clusters / 10**step for step in range(_MOST_RIDGES)]
    least = min(np.median(Z.variances) / _BELOW_NOISE, ridges[1])
    ridges = [float(ridge)] if ridge else [value for value in ridges if value >= least]
    most = max(2, n // (2 * (k or 2)))
    counts = sorted({int(min(count or min(usual, most), n - 1)) for usual in _NEIGHBOURS})
    kinds = [(value, bool(signed)) for value in ridges]
    # Centred data may hold two clusters on opposite sides. Only k tells them from one line.
    if signed is None and k and (Z.rows[:, 0].min() < 0 < Z.rows[:, 0].max()):
        kinds.append((float(ridge or 1), True))
    return [Setting(*kind, count) for kind in kinds for count in counts]


def candidates(
    Z: Coordinates,
    coder: Coder,
    tried: Sequence[Setting],
    k: int | None,
    most: int,
    rng: np.random.Generator,
    advance: Callable[[], object],
) -> Iterator[Candidate]:
    """The best partition of each graph, into `k` clusters or else into at most `most`."""
    longest = max(setting.n_neighbors for setting in tried)

    @functools.lru_cache(maxsize=1)
    def neighbours(ridge: float, signed: bool) -> graph.Neighbours:
        return graph.neighbours(Z, ridge, longest, signed=signed)

    lengths: dict[bytes, float] = {}
    for setting in tried:
        affinity = neighbours(setting.ridge, setting.signed).affinity(setting.n_neighbors)
        spectrum = spectral.least_eigenpairs(affinity, 2 * k if k else most + 1, rng)
        found = []
        for count in [k] if k else spectrum.likely_counts(most):
            for labels in map(in_order_of_size, spectral.cuts(spectrum, count, rng)):
                if (key := labels.tobytes()) not in lengths:
                    lengths[key] = coder.length(labels)
                found.append(
                    Candidate(setting, affinity, labels, spectrum.gap(count), lengths[key])
                )
        yield max(found, key=lambda candidate: candidate.merit)
        advance()


def in_order_of_size(labels: np.ndarray) -> np.ndarray:
    """The same partition, numbered from its largest cluster. Ties go by first row."""
    _, first, inverse, sizes = np.unique_all(labels)
    return np.argsort(np.lexsort((first, -sizes)))[inverse]
