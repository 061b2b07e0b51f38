"""The estimator: cluster a sample, fit a density to its clusters, and label every row."""

import warnings
from dataclasses import KW_ONLY
from functools import partial
from typing import Any, Self

import numpy as np
from sklearn.base import ClusterMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.validation import check_is_fitted

from ctrlfast._arrays import Array, to_host
from ctrlfast._clustering import mixture, sample, stages
from ctrlfast._clustering.mixture import Mixture
from ctrlfast._clustering.stages import Clustering, Options
from ctrlfast._data import parameters
from ctrlfast._data.estimator import RowEstimator
from ctrlfast._data.rows import local, map_rows
from ctrlfast._util.memory import check_memory
from ctrlfast._util.progress import progress
from ctrlfast._util.table import format_table

# Every graph is tried on this many rows, and the best few again on the whole sample.
_SEARCH_ROWS = 2000
_SAMPLE_ROWS = 6000
_ROWS_PER_CLUSTER = 20
# Past this many features the Gram is of the rows, which keeps the sample small.
_WIDE = 2048
# The sample gains the worst-fitting of ten times as many rows, up to a tenth of those searched.
_SCREENED_PER_ROW = 10
_MISFIT_SHARE = 0.1
_TYPICAL = 10
_ALTERNATIVES = 3


@parameters.declared
class SubspaceClustering(ClusterMixin, RowEstimator):
    """Find the subspaces that unlabelled rows lie near.

    Ridge regression writes each row as a sum of the others, and the largest weights make a graph.
    Spectral clustering cuts several such graphs, and the shortest coding length picks one cut. If
    the round clusters of k-means code held-out rows better, they are taken instead. A density
    fitted to the clusters then labels every row.

    X may be an array, a DataFrame, a memory map, a SciPy sparse matrix, or a CuPy or Dask array.

    Parameters
    ----------
    n_clusters : int or "auto", default="auto"
        The number of clusters. "auto" finds it, and warns if no number stands out.
    max_clusters : int, default=50
        The most that "auto" considers.
    ridge : float or "auto", default="auto"
        What the regression adds to the second moment of the unit rows, whose trace is 1.
    n_neighbors : int or "auto", default="auto"
        The weights that each row keeps.
    signed : bool or "auto", default="auto"
        Keep only positive weights, so that the graph does not join x and -x.
    normalize : bool or "auto", default="auto"
        True clusters the rows' directions by the graph, and ignores their lengths. False clusters
        the rows as they are, by k-means. "auto" takes whichever codes held-out rows better.
    eps_sq : float or "auto", default="auto"
        ε², the squared precision of the coding length. "auto" puts it above the noise.
    rank : int or "auto", default="auto"
        The principal directions that each cluster's density keeps.
    sample_size : int or "auto", default="auto"
        The rows that the graph is built on. "auto" is 6,000, or 2,000 past 2,048 features, and at
        least 20 per cluster. Some badly fitting rows are added to these.
    backend : {"auto", "native", "reference"}, default="auto"
        As for the rates.
    random_state : int, Generator, RandomState or None, default=None
        Seeds the sample, the eigensolver and k-means.
    verbose : bool, default=False
        Show progress. Otherwise it shows only on a terminal, once a fit proves long.

    Attributes
    ----------
    labels_ : ndarray of shape (n_samples,)
        Each row's cluster, numbered from the largest, as ``predict`` gives it. A zero row gets -1.
    verdict_ : str
        What was found and how far to trust it, in a sentence or two.
    n_clusters_, ridge_, n_neighbors_, signed_, normalize_, eps_sq_
        What was chosen or given.
    count_scores_ : dict of int to float
        The score of each number of clusters that was considered. Higher is better.
    criterion_ : {"eigenvalue jump", "modularity"}
        What those scores measure.
    alternatives_ : dict of int to float
        Up to three other numbers of clusters at which the score peaks, best first.
    eigengap_ : float
        The graph's gap after ``n_clusters_`` eigenvalues, relative to their mean. Above 5 the
        clusters are well apart, and near 1 they blend.
    typical_indices_ : list of ndarray
        For each cluster, the positions in X of its ten likeliest sampled rows, likeliest first.
    held_out_scores_ : ndarray of shape (n_held_out,)
        ``score_samples`` of a few hundred training rows, each under a density fitted without it.
        Take an outlier threshold from these, since the training rows' own scores are too high.
    sample_indices_ : ndarray of shape (n_sampled,)
        Sorted positions in X. Zero rows, copies of a row and stray rows are left out.
    affinity_matrix_ : csr_array of shape (n_sampled, n_sampled)
        The symmetric graph over those rows.
    ranks_ : ndarray of shape (n_clusters,)
        The principal directions that each cluster keeps. A round cluster keeps none.
    spectra_ : ndarray of shape (n_clusters, at most 128)
        Each cluster's standard deviations along its principal directions.
    weights_, means_, components_, variances_, noise_variances_ : ndarray
        The density. Cluster j owns ``ranks_[j]`` rows of ``components_`` and of ``variances_``, in
        turn. For very wide sparse X, ``means_`` and ``components_`` are CSR arrays.
    scale_ : float or None
        The density is that of the rows divided by this. None divides each by its own length.

    Examples
    --------
    >>> import ctrlfast as cf
    >>> X, y = cf.datasets.make_subspaces([60, 40], 20, [3, 2], random_state=0)
    >>> model = cf.SubspaceClustering(random_state=0).fit(X)
    >>> model.n_clusters_, model.ranks_.tolist()
    (2, [3, 2])
    >>> cf.metrics.clustering_accuracy(y, model.labels_)
    1.0
    """

    __module__ = "ctrlfast"

    n_clusters: int | str = parameters.integer("auto")
    _: KW_ONLY
    max_clusters: int = parameters.integer(50, 2)
    ridge: float | str = parameters.positive("auto")
    n_neighbors: int | str = parameters.integer("auto")
    signed: bool | str = parameters.flag("auto")
    normalize: bool | str = parameters.flag("auto")
    eps_sq: float | str = parameters.positive("auto")
    rank: int | str = parameters.integer("auto")
    sample_size: int | str = parameters.integer("auto")
    backend: str = parameters.choice("auto", "native", "reference")
    random_state: Any = None
    verbose: bool = False

    def fit(self, X: Any, y: Any = None) -> Self:
        """Cluster the rows of X. If this fails, the estimator stays as it was.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            The rows.
        y : None
            Ignored.

        Returns
        -------
        SubspaceClustering
            The fitted estimator.
        """
        with self._fitting():
            X = local(self._rows(X, reset=True))
            with progress(verbose=self.verbose, total=1, desc="clustering") as bar:
                found, at_random = self._cluster_sample(X, bar)
                self.labels_, found = self._label_rows(X, found)
                bar.update()
            self._keep_density(found, at_random)
            self._keep_choices(found)
        return self

    def predict(self, X: Any) -> Array:
        """Each row's likeliest cluster.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            The rows.

        Returns
        -------
        array of shape (n_samples,)
            The cluster, or -1 for a zero row.
        """
        return self._apply(mixture.assign, X)

    def score_samples(self, X: Any) -> Array:
        """Each row's log-density: that of its direction, or of the row over ``scale_``.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            The rows.

        Returns
        -------
        array of shape (n_samples,)
            Low for a row far from every cluster, and -inf for a zero row.
        """
        return self._apply(mixture.score, X)

    def score(self, X: Any, y: Any = None) -> float:
        """The mean of ``score_samples``, for choosing parameters on held-out rows.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            The rows.
        y : None
            Ignored.

        Returns
        -------
        float
            The mean over the rows that are not zero. Higher is better.
        """
        scores = to_host(self.score_samples(X))
        return float(scores[scores > -np.inf].mean())

    def summary(self) -> str:
        """The verdict, what the fit chose, and a table of the clusters.

        Returns
        -------
        str
            Markdown.
        """
        check_is_fitted(self)
        sizes = np.bincount(self.labels_ + 1)
        names = "n_clusters", "ridge", "n_neighbors", "signed", "eps_sq"
        choices = [
            (name, getattr(self, f"{name}_"), "found" if self._given(name) is None else "given")
            for name in names
        ]
        clusters = zip(range(self.n_clusters_), sizes[1:], self.ranks_, strict=True)
        zeros = f" {sizes[0]:,} rows are zero, and have the label -1." if sizes[0] else ""
        return "\n\n".join([
            getattr(self, "verdict_", f"{self.n_clusters_} clusters."),
            f"{len(self.labels_):,} rows, of which {len(self.sample_indices_):,} are in the graph. "
            f"Its eigengap is {self.eigengap_:.3g}: above 5, clusters are well apart.{zeros}",
            format_table(("choice", "value", "source"), choices),
            format_table(("cluster", "rows", "rank"), clusters),
        ])  # fmt: skip

    def _given(self, name: str) -> Any:
        """A parameter's value, or None for "auto"."""
        value = getattr(self, name)
        return None if isinstance(value, str) else value

    def _sizes(self, X: Array) -> tuple[int, int]:
        """The rows to search on, and those of the whole sample."""
        (n_rows, width), k = X.shape, self._given("n_clusters") or 1
        if max(k, 2) > n_rows:
            asked = f"n_clusters={self.n_clusters!r}"
            raise ValueError(f"{asked} needs more than the rows of X (n_samples={n_rows})")
        searched = max(_SEARCH_ROWS, _ROWS_PER_CLUSTER * k)
        size = self._given("sample_size") or max(searched, _SAMPLE_ROWS * (width <= _WIDE))
        if size < max(k, 2):
            raise ValueError(f"sample_size={size} is too small for n_clusters={self.n_clusters!r}")
        size = min(size, n_rows)
        vectors = 2 * (self._given("n_clusters") or self.max_clusters)
        entries = sample.row_entries(X) + 3 * min(size, width) + 2 * min(size, 4 * vectors)
        entries += 8 * min(size, self._given("n_neighbors") or 0)
        remedy = "lower sample_size, n_clusters or n_neighbors"
        check_memory(8 * size * entries, f"a graph of {size} rows of {width} features", remedy)
        return min(searched, size), size

    def _cluster_sample(self, X: Array, bar: Any) -> tuple[Clustering, np.ndarray]:
        """The clusters of a sample, and the positions in X of the rows drawn at random."""
        n_rows, (searched, size) = X.shape[0], self._sizes(X)
        rng = parameters.make_generator(self.random_state)
        order, seed = rng.permutation(n_rows), int(rng.integers(2**31))
        given = ("n_clusters", "ridge", "signed", "n_neighbors", "eps_sq", "normalize")
        options = Options._make(
            [*map(self._given, given), self.max_clusters, self.backend, seed, bar, ()]
        )
        drawn = whole = sample.draw(X, order, size)
        if not len(drawn.indices):
            raise ValueError("every row of X is zero, so there is nothing to cluster")
        found = first = stages.cluster(drawn.pick(slice(searched)), options)
        if len(drawn.indices) == size < n_rows:
            # A small cluster has few rows in the sample, and shows by fitting none of the others.
            screened = order[~np.isin(order, drawn.indices)][: size * _SCREENED_PER_ROW]
            score = partial(mixture.score, mixture=self._fit_density(first, first.labels))
            worst = sample.lowest_first(X, screened, score)
            whole = drawn.join([drawn, sample.draw(X, worst, int(_MISFIT_SHARE * searched) or 1)])
        if len(whole.indices) > searched:
            options = options._replace(finalists=first.finalists, normalize=not first.scale)
            if first.counts.criterion == "modularity":
                # It takes all the graphs to score counts in that way, so the first choice stands.
                options = options._replace(n_clusters=first.labels.max() + 1)
                return stages.cluster(whole, options)._replace(counts=first.counts), drawn.indices
            found = stages.cluster(whole, options)
        return found, drawn.indices

    def _fit_density(self, found: Clustering, labels: np.ndarray) -> Mixture:
        return mixture.fit(found.drawn, found.Z, labels, found.scale, self._given("rank"))

    def _label_rows(self, X: Array, found: Clustering) -> tuple[np.ndarray, Clustering]:
        """Each row's cluster, numbered from the largest, and `found` with the same numbers."""
        labels = to_host(map_rows(mixture.assign, X, self._fit_density(found, found.labels)))
        sizes = np.bincount(labels + 1, minlength=found.labels.max() + 2)[1:]
        # A cluster that holds no row gets -1, as does the label -1 itself.
        names = np.append(np.where(sizes, np.argsort(np.argsort(-sizes, kind="stable")), -1), -1)
        return names[labels], found._replace(labels=names[found.labels])

    def _keep_density(self, found: Clustering, at_random: np.ndarray) -> None:
        """Set the attributes of the density, and those that score the sample by it."""
        drawn, refit = found.drawn, partial(self._fit_density, found)
        density = refit(found.labels)
        for name, value in density._asdict().items():
            setattr(self, f"{name}_", value)
        self.n_clusters_ = k = len(density.weights)
        self.held_out_scores_ = mixture.held_out_scores(drawn, found.labels, refit, at_random)
        ranked = drawn.indices[np.argsort(-mixture.score(drawn.rows, density, drawn.lengths))]
        self.typical_indices_ = [ranked[self.labels_[ranked] == j][:_TYPICAL] for j in range(k)]

    def _keep_choices(self, found: Clustering) -> None:
        """Set the attributes that say what was chosen and how surely, and warn of doubts."""
        k, asked = self.n_clusters_, self._given("n_clusters")
        self.criterion_, scores, clear = found.counts
        place = np.argsort(found.drawn.indices)
        self.sample_indices_ = found.drawn.indices[place]
        self.affinity_matrix_ = found.graph.affinity[place][:, place].sorted_indices()
        self.ridge_, self.signed_, self.n_neighbors_ = found.graph.setting
        self.eigengap_, self.eps_sq_ = found.graph.spectrum.gap(k), found.eps_sq
        self.normalize_, self.count_scores_ = not found.scale, scores
        peaks = [j for j in scores if scores[j] >= max(scores.get(j - 1, 0), scores.get(j + 1, 0))]
        others = sorted(set(peaks) - {k}, key=lambda j: -scores[j])[:_ALTERNATIVES]
        self.alternatives_ = {j: scores[j] for j in others}
        self.verdict_ = self._verdict(clear)
        if k < (asked or 0):
            message = f"only {k} of n_clusters={asked} clusters hold rows: X has fewer than that"
            warnings.warn(message, ConvergenceWarning, stacklevel=3)
        elif not asked and not clear:
            warnings.warn(self.verdict_, ConvergenceWarning, stacklevel=3)

    def _verdict(self, clear: bool) -> str:
        k, gap = self.n_clusters_, f"eigengap {self.eigengap_:.3g}"
        verdict = f"{k} {'subspace' if self.normalize_ else 'round'} cluster{'s' * (k > 1)}"
        if clear:
            return f"{verdict}, clearly marked ({gap})."
        if self._given("n_clusters"):
            why = f"they may blend ({gap})" if self.normalize_ else "subspaces fit the rows worse"
            return f"{verdict}, as asked: {why}."
        others = ", ".join(map(str, self.alternatives_)) or "none"
        return (
            f"{verdict}, but that number is a guess: no count stands out ({gap}), and X may have "
            f"no clusters. Other good counts: {others}. Give n_clusters if you know it, or try "
            "those and judge each by its clusters' typical rows."
        )

    def _apply(self, function: Any, X: Any) -> Array:
        # Models from earlier releases have no scale_, and see only directions.
        density = Mixture._make(getattr(self, f"{name}_", None) for name in Mixture._fields)
        return map_rows(function, self._rows(X), density)
