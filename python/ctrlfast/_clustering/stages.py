"""From a sample of rows to its clusters. Each function is one stage, and calls those below it."""

from typing import NamedTuple

import numpy as np
from scipy.sparse.csgraph import connected_components
from sklearn.cluster import KMeans
from sklearn.metrics import adjusted_rand_score
from tqdm.auto import tqdm

from ctrlfast._clustering import held_out, pieces, sample, search, spectral
from ctrlfast._clustering.coding import CodingLength
from ctrlfast._clustering.sample import Coordinates, DistinctRows
from ctrlfast._clustering.search import Graph, GraphSetting

_FINALISTS = 3
# Structure finer than this ε², about 2% of a row's length, does not count when graphs are compared.
_FINEST_PRECISION = 5e-4
# A graph falls apart into k clusters if its eigenvalues jump by this ratio after k.
_APART = 5
# Above this eigengap a number of clusters stands out.
_CLEAR_GAP = 5
_LEAST_ROWS_PER_CLUSTER = 8
# A group has few rows if a cluster of the mean size has this many times more.
_FEW = 10
_MOST_ROUNDS = 4
# An edge this faint only joins rows that have nothing in common.
_FAINT_WEIGHT = 1e-4
# What the other rows must save for each row that is set aside.
_NATS_PER_STRAY = 10
_K_MEANS_DIRECTIONS = 128
# Coding lengths within this many nats per row count as equal.
_NEGLIGIBLE_NATS = 0.1
# Above this adjusted Rand index two partitions count as one.
_SAME = 0.98
# k-means weighs a row by its copies, up to this many times their median number.
_MOST_COPIES = 4
_JUDGED_ROWS = 2000


class Options(NamedTuple):
    """What the user has fixed. None leaves a choice open."""

    n_clusters: int | None
    ridge: float | None
    signed: bool | None
    n_neighbors: int | None
    eps_sq: float | None
    normalize: bool | None
    max_clusters: int
    backend: str
    seed: int
    bar: tqdm
    finalists: tuple[GraphSetting, ...]  # the only graphs to try, unless empty


class Counts(NamedTuple):
    """A score for each number of clusters, and whether the one that was taken stands out."""

    criterion: str
    scores: dict[int, float]
    clear: bool


class Clustering(NamedTuple):
    """A sample's clusters, and how they were chosen."""

    drawn: DistinctRows
    Z: Coordinates  # of the rows over `scale` or, if that is None, of their directions
    labels: np.ndarray  # -1 for an outlier
    graph: Graph
    finalists: tuple[GraphSetting, ...]
    eps_sq: float
    counts: Counts
    scale: float | None = None


def cluster(drawn: DistinctRows, options: Options) -> Clustering:
    """The clusters of the rows, but for near copies and for strays that would take a cluster.

    Strays are set aside and the rest clustered again. That stands if it codes the rest so much
    better that it pays for the strays. Otherwise they are a real cluster, though a small one.
    """
    drawn, Z = sample.without_near_copies(drawn)
    if len(drawn.indices) < (needed := max(2, options.n_clusters or 0)):
        raise ValueError(
            f"n_clusters={options.n_clusters or 'auto'!r} needs {needed} distinct rows that are "
            f"not zero, and X has {len(drawn.indices)}"
        )
    best = latest = _counted(drawn, Z, options)
    # Once some strays are gone others may take their place, so a round need not gain at once.
    for _ in range(_MOST_ROUNDS):
        drawn = latest.drawn.pick(~_strays(latest))
        if not _FEW * (options.n_clusters or 1) <= len(drawn.indices) < len(latest.labels):
            break
        latest = _counted(drawn, sample.coordinates(drawn.rows), options)
        kept = np.isin(best.drawn.indices, drawn.indices)
        saved = _saving(latest, best.labels[kept], options) * kept.sum()
        best = latest if saved > _NATS_PER_STRAY * (~kept).sum() else best
    return best


def _saving(found: Clustering, labels: np.ndarray, options: Options) -> float:
    """The nats per row by which the clusters of `found` beat `labels`."""
    coder = CodingLength(found.Z, options.backend)
    # Unit rows of a subspace lie on a sphere, which held-out Gaussians would gain by cutting up.
    if not found.scale and pieces.are_subspaces(coder, found.labels):
        return coder.length(labels + 1, found.eps_sq) - coder.length(found.labels + 1, found.eps_sq)
    return held_out.length(found.Z.rows, labels) - held_out.length(found.Z.rows, found.labels)


def _strays(found: Clustering) -> np.ndarray:
    """Which rows lie in a group of few rows that has a cluster to itself, or is cut off."""
    clusters = found.labels + 1
    few = len(clusters) / clusters.max() / _FEW
    small = (np.bincount(clusters, found.drawn.copies)[clusters] < few) & (clusters > 0)
    parts = connected_components(found.graph.affinity > _FAINT_WEIGHT)[1]
    return small | (np.bincount(parts)[parts] < few)


def _counted(drawn: DistinctRows, Z: Coordinates, options: Options) -> Clustering:
    """The clusters, with their number taken from the eigenvalues or else from the modularity."""
    built = _graphs(Z, options)
    found = _partition(drawn, Z, built, options)
    most = min(options.max_clusters, len(Z.rows) // _LEAST_ROWS_PER_CLUSTER)
    # Modularity would cut the long, thin graphs of nearly noiseless rows into short pieces.
    noiseless = found.eps_sq == _FINEST_PRECISION
    if options.n_clusters or found.counts.clear or noiseless or most < 2:
        return found
    scores = search.modularity_scores(built, most)
    k = max(scores, key=scores.__getitem__)
    options = options._replace(n_clusters=k)
    found = _partition(drawn, Z, _graphs(Z, options), options)
    clear = found.graph.spectrum.gap(k) > _CLEAR_GAP and not found.scale
    return found._replace(counts=Counts("modularity", scores, clear))


def _graphs(Z: Coordinates, options: Options) -> list[Graph]:
    k = options.n_clusters
    given = options.ridge, options.signed, options.n_neighbors
    tried = sorted(options.finalists) or search.settings(Z, k, *given)
    n_vectors = options.max_clusters + 1 if not k else 2 * k if k <= search.MANY_CLUSTERS else k + 1
    return list(search.graphs(Z, tried, n_vectors, options.seed, options.bar))


def _partition(
    drawn: DistinctRows, Z: Coordinates, built: list[Graph], options: Options
) -> Clustering:
    """The best cut of any graph, repaired, unless round clusters code the rows better."""
    given, coder = options.n_clusters, CodingLength(Z, options.backend)
    scores = search.eigenvalue_scores(built, 2 * given if given else options.max_clusters)
    apart = {k for k, score in scores.items() if score > _APART}
    k = given or max(scores, key=scores.__getitem__, default=2)
    eps_sq = float(options.eps_sq or max(coder.precision(Z.noise), _FINEST_PRECISION))

    ranked = search.ranked_cuts(built, k, coder, eps_sq, options.seed)
    best = ranked[0]._replace(labels=coder.refine(ranked[0].labels))
    if not given and eps_sq == _FINEST_PRECISION and k not in apart:
        # The graph of nearly noiseless rows is long and thin, and has jumps within a cluster.
        best = best._replace(labels=coder.merge(best.labels, eps_sq, 1, k))
    graph, labels = pieces.reassemble(best, built, coder, given, options.eps_sq)

    clear = labels.max() + 1 in apart or pieces.are_subspaces(coder, labels)
    closest = tuple(dict.fromkeys([graph.setting, *(each.graph.setting for each in ranked)]))
    counts = Counts("eigenvalue jump", scores, clear)
    found = Clustering(drawn, Z, labels, graph, closest[:_FINALISTS], eps_sq, counts)
    if options.normalize or (options.normalize is None and len(labels) < _LEAST_ROWS_PER_CLUSTER):
        return found
    return _round_if_shorter(found, built, coder, options)


def _round_if_shorter(
    found: Clustering, built: list[Graph], coder: CodingLength, options: Options
) -> Clustering:
    """The partition that k-means finds among the rows as they are, if it codes them better.

    It is coded as clusters of similar shapes, which is what k-means assumes. With a shape each, its
    compact cells would beat the true clusters on any curved surface.
    """
    drawn, k = found.drawn, options.n_clusters or found.labels.max() + 1
    scale = float(np.median(drawn.lengths))
    rows = found.Z.rows * (drawn.lengths / scale)[:, None]
    Z = sample.coordinates(rows - rows.mean(axis=0), max(_K_MEANS_DIRECTIONS, k))
    weights = np.minimum(drawn.copies, _MOST_COPIES * np.median(drawn.copies))
    model = KMeans(k, n_init=min(10, 1 + 500 // k), random_state=options.seed)
    labels = spectral.k_means(model, Z.rows, weights)
    if options.normalize is None:
        if adjusted_rand_score(labels[found.labels >= 0], found.labels[found.labels >= 0]) > _SAME:
            return found
        # The columns of a narrow table have their own units, so there clusters may differ in shape.
        lost = coder.length(labels, found.eps_sq) - coder.length(found.labels + 1, found.eps_sq)
        table = rows.shape[1] <= held_out.DIRECTIONS and lost < _NEGLIGIBLE_NATS
        shapes = held_out.ANY_SHAPES if table else held_out.SIMILAR_SHAPES
        judged = np.arange(len(rows))
        if step := sample.binary_step(drawn):
            # The clusters of such rows show in how often each occurs.
            repeats = np.ceil(weights / max(weights.sum() / _JUDGED_ROWS, 1))
            judged = np.repeat(judged, repeats.astype(int))
            # A density would reward any cut along a column of two values, unless noise blurs them.
            rows = np.random.default_rng(options.seed).normal(rows[judged], step / scale / 2)
        rival = held_out.length(rows, labels[judged], shapes)
        if rival >= held_out.length(rows, found.labels[judged]):
            return found
    graph = max(built, key=lambda each: search.modularity(each.affinity, labels))
    counts = found.counts._replace(clear=False)
    return found._replace(Z=Z, scale=scale, labels=labels, graph=graph, counts=counts)
