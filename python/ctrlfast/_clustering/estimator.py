"""The estimator: draw a sample, search its graphs, fit a density, and label every row."""

import warnings
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np
from sklearn.base import BaseEstimator, ClusterMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.validation import check_is_fitted
from tqdm.auto import tqdm

from ctrlfast._arrays import Array, to_host
from ctrlfast._clustering import mixture, pieces, sample, search, spectral
from ctrlfast._clustering.coding import Coder
from ctrlfast._clustering.mixture import Mixture
from ctrlfast._clustering.sample import Sample
from ctrlfast._data.rows import local, map_rows
from ctrlfast._data.validation import (
    all_or_nothing,
    check_choice,
    check_integer,
    check_positive,
    check_rows,
    make_generator,
)
from ctrlfast._util.memory import check_memory
from ctrlfast._util.table import format_table

# Every graph is tried on this many rows, and the best few again on the whole sample.
_SEARCH_ROWS = 2000
_SAMPLE_ROWS = 6000
_ROWS_PER_CLUSTER = 20
_FINALISTS = 3
# Past this many features the Gram is of the rows, which keeps the sample small.
_WIDE = 2048
# The sample gains the worst-fitting of ten times as many rows, up to a tenth of those searched.
_SCREENED_PER_ROW = 10
_MISFIT_SHARE = 0.1
_QUIET_SECONDS = 2


class _Found(NamedTuple):
    """A sample, its best graph, the settings that came closest, and its clusters' density."""

    sample: Sample
    graph: search.Graph
    finalists: list[search.Setting]
    mixture: Mixture
    eps_sq: float


class SubspaceClustering(ClusterMixin, BaseEstimator):
    """Find the subspaces that unlabelled rows lie near.

    Ridge regression writes each row as a sum of the others, and the largest weights make a graph.
    Spectral clustering cuts several such graphs, and the eigengap and the coding length pick one
    cut. A density fitted to its clusters then labels every row. Only a row's direction counts.

    X may be an array, a DataFrame, a memory map, a SciPy sparse matrix, or a CuPy or Dask array.

    Parameters
    ----------
    n_clusters : the number of subspaces. "auto" finds it, up to `max_clusters`.
    max_clusters : the most that "auto" considers.
    ridge : what the regression adds to the second moment of the unit rows, whose trace is 1.
    n_neighbors : the weights that each row keeps.
    signed : keep only positive weights, so that x and -x may fall in different clusters.
    eps_sq : ε², the squared precision of the coding length. "auto" puts it above the noise.
    rank : the principal directions that each cluster's density keeps.
    sample_size : the rows that the graph is built on. "auto" is 6,000, or 2,000 past 2,048
        features, and at least 20 per cluster. Some badly fitting rows are added to these.
    backend : "auto", "native" or "reference", as for the rates.
    random_state : seeds the sample, the eigensolver and k-means.
    verbose : show progress. Otherwise it shows only on a terminal, once a fit proves long.

    Attributes
    ----------
    labels_ : each row's cluster, numbered from the largest, as `predict` gives it. A zero row has
        no direction, and gets -1.
    n_clusters_, ridge_, n_neighbors_, signed_, eps_sq_, ranks_ : what was chosen or given.
    eigengap_ : the graph's gap after `n_clusters_` eigenvalues, relative to their mean. Above 5
        the clusters are well apart, and near 1 they blend.
    affinity_matrix_ : the graph, as a symmetric CSR array over the rows `sample_indices_`.
    sample_indices_ : sorted positions in X. Zero rows and repeats of a row are left out.
    spectra_ : (k, at most 128). Each cluster's deviations along its principal directions.
    weights_, means_, components_, variances_, noise_variances_ : the density. Cluster j owns
        `ranks_[j]` rows of `components_` and of `variances_`, in turn.
    """

    __module__ = "ctrlfast"

    def __init__(
        self,
        n_clusters: int | str = "auto",
        *,
        max_clusters: int = 50,
        ridge: float | str = "auto",
        n_neighbors: int | str = "auto",
        signed: bool | str = "auto",
        eps_sq: float | str = "auto",
        rank: int | str = "auto",
        sample_size: int | str = "auto",
        backend: str = "auto",
        random_state: Any = None,
        verbose: bool = False,
    ) -> None:
        self.n_clusters = n_clusters
        self.max_clusters = max_clusters
        self.ridge = ridge
        self.n_neighbors = n_neighbors
        self.signed = signed
        self.eps_sq = eps_sq
        self.rank = rank
        self.sample_size = sample_size
        self.backend = backend
        self.random_state = random_state
        self.verbose = verbose

    def fit(self, X: Any, y: Any = None) -> Self:
        """Cluster the rows of X. If this fails, the estimator stays as it was. y is ignored."""
        self._check_parameters()
        with all_or_nothing(self):
            X = local(check_rows(self, X, reset=True, large=True))
            shown = {"disable": False} if self.verbose else {"disable": None, "leave": False}
            delay = 0 if self.verbose else _QUIET_SECONDS
            with tqdm(total=1, desc="clustering", unit="step", delay=delay, **shown) as bar:
                found = self._find(X, bar)
                labels = to_host(map_rows(mixture.assign, X, found.mixture))
                bar.update()
            self._keep(found, labels)
        return self

    def predict(self, X: Any) -> Array:
        """Each row's likeliest cluster, or -1 for a zero row."""
        return self._apply(mixture.assign, X)

    def score_samples(self, X: Any) -> Array:
        """The log-density of each row's direction: low far from every subspace, -inf for zero."""
        return self._apply(mixture.score, X)

    def summary(self) -> str:
        """What the fit chose, and a Markdown table of the clusters."""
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
            f"{len(self.labels_):,} rows, of which {len(self.sample_indices_):,} are in the graph. "
            f"Its eigengap is {self.eigengap_:.3g}: above 5, clusters are well apart.{zeros}",
            format_table(("choice", "value", "source"), choices),
            format_table(("cluster", "rows", "rank"), clusters),
        ])  # fmt: skip

    def _given(self, name: str) -> Any:
        """A parameter's value, or None for "auto"."""
        value = getattr(self, name)
        return None if isinstance(value, str) else value

    def _check_parameters(self) -> None:
        for name in ("n_clusters", "n_neighbors", "rank", "sample_size"):
            check_integer(name, getattr(self, name), also=("auto",))
        check_integer("max_clusters", self.max_clusters, 2)
        for name in ("ridge", "eps_sq"):
            check_positive(name, getattr(self, name), also=("auto",))
        if not isinstance(self.signed, bool | np.bool_) and str(self.signed) != "auto":
            raise ValueError(f"signed must be True, False or 'auto', not {self.signed!r}")
        check_choice("backend", self.backend, ("auto", "native", "reference"))

    def _sizes(self, X: Array) -> tuple[int, int]:
        """The rows to search on, and those of the whole sample."""
        (n_rows, width), k = X.shape, self._given("n_clusters") or 1
        if k > n_rows:
            raise ValueError(f"n_clusters={k} is more than the rows of X (n_samples={n_rows})")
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

    def _find(self, X: Array, bar: tqdm) -> _Found:
        n_rows, (searched, size) = X.shape[0], self._sizes(X)
        rng = make_generator(self.random_state)
        order = rng.permutation(n_rows)
        drawn = sample.draw(X, order, size)
        distinct, needed = len(drawn.indices), max(2, self._given("n_clusters") or 0)
        if distinct < needed:
            raise ValueError(
                f"n_clusters={self.n_clusters!r} needs {needed} distinct rows that are not zero, "
                f"and X has {distinct} (n_samples={n_rows})"
            )
        found = self._search(drawn.pick(slice(searched)), (), rng, bar)
        if distinct == size < n_rows:
            # A small cluster has few rows in the sample, and shows by fitting none of the others.
            screened = order[~np.isin(order, drawn.indices)][: size * _SCREENED_PER_ROW]
            worst = sample.lowest_first(X, screened, partial(mixture.score, mixture=found.mixture))
            drawn = sample.draw(X, worst, int(_MISFIT_SHARE * searched), drawn)
        if len(drawn.indices) > searched:
            found = self._search(drawn, found.finalists, rng, bar)
        return found

    def _search(
        self,
        drawn: Sample,
        finalists: Sequence[search.Setting],
        rng: np.random.Generator,
        bar: tqdm,
    ) -> _Found:
        """Try the settings of `finalists` on a sample or, with none, all that are open."""
        Z, k = sample.coordinates(drawn.rows), self._given("n_clusters")
        tried = sorted(finalists) or search.settings(
            Z, k, *map(self._given, ("ridge", "signed", "n_neighbors"))
        )
        bar.total += 2 * len(tried)
        graphs = []
        for graph in search.graphs(Z, tried, 2 * k if k else self.max_clusters + 1, rng):
            graphs.append(graph)
            bar.update()
        count = k or spectral.count_clusters([each.spectrum for each in graphs], self.max_clusters)
        coder = Coder(Z, self.backend)
        eps_sq = float(self._given("eps_sq") or coder.precision(Z.noise))
        judged = []
        for graph in graphs:
            judged.append(search.judge(graph, count, coder, eps_sq, rng))
            bar.update()
        ranked = [partition for _, partition in sorted(judged, key=lambda pair: -pair[0])]
        best = ranked[0]._replace(labels=coder.refine(search.steadied(ranked[0], rng)))
        best = pieces.reassemble(best, graphs, coder, k, self._given("eps_sq"))
        closest = dict.fromkeys(partition.graph.setting for partition in [best, *ranked])
        density = mixture.fit(drawn.rows, Z, best.labels, self._given("rank"))
        return _Found(drawn, best.graph, list(closest)[:_FINALISTS], density, eps_sq)

    def _keep(self, found: _Found, labels: np.ndarray) -> None:
        """Set the attributes, with the clusters that hold rows numbered from the largest."""
        best, sizes = found.graph, np.bincount(labels + 1)[1:]
        order = np.argsort(-sizes, kind="stable")[: np.count_nonzero(sizes)]
        if len(order) < (self._given("n_clusters") or 0):
            warnings.warn(
                f"only {len(order)} of n_clusters={self.n_clusters} clusters hold rows: X has "
                "fewer subspaces than that, and multiples of a row count as one",
                ConvergenceWarning,
                stacklevel=3,
            )
        names = np.full(len(sizes) + 1, -1)
        names[order] = np.arange(len(order))
        self.labels_, self.n_clusters_ = names[labels], len(order)
        self.ridge_, self.signed_, self.n_neighbors_ = best.setting
        self.eigengap_, self.eps_sq_ = best.spectrum.gap(len(order)), found.eps_sq
        place = np.argsort(found.sample.indices)
        self.sample_indices_ = found.sample.indices[place]
        self.affinity_matrix_ = best.affinity[place][:, place].sorted_indices()
        for name, value in found.mixture.select(order)._asdict().items():
            setattr(self, f"{name}_", value)

    def _apply(self, function: Any, X: Any) -> Array:
        check_is_fitted(self)
        density = Mixture(*(getattr(self, f"{name}_") for name in Mixture._fields))
        X = check_rows(self, X, reset=False, large=True)
        return map_rows(function, X, density)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags
