"""SubspaceClustering beside KMeans, spectral clustering, SSC-OMP and Leiden, and its speed.

    python -m bench.clustering --data FOLDER --embeddings FOLDER [--only NAME] [--publish]

The folders are those of `bench.real_sets`. Without them, digits is the only real set. Leiden needs
`pip install igraph`.
"""

import argparse
import random
import time
import tracemalloc
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import igraph
import numpy as np
from scipy import linalg, sparse
from sklearn.cluster import KMeans, SpectralClustering
from sklearn.decomposition import PCA
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import adjusted_rand_score
from sklearn.neighbors import kneighbors_graph
from sklearn.preprocessing import normalize

import ctrlfast as cf
from bench import real_sets
from bench.real_sets import Labelled
from bench.report import publish, table
from ctrlfast.datasets import make_subspaces
from ctrlfast.metrics import clustering_accuracy

AUTO_DRAWS = 38
OMP_TERMS = (5, 10)
FURTHER = ("iris", "wine", "cancer", "Epileptic")


def omp_affinities(X: np.ndarray) -> Iterator[np.ndarray]:
    """The graph of SSC-OMP (You, Robinson and Vidal, 2016), after each count of `OMP_TERMS`.

    Every unit row greedily takes the other row that best matches its residual, and is refitted.
    """
    unit = normalize(X.astype(np.float64))
    gram, rows = unit @ unit.T, np.arange(len(X))[:, None]
    chosen, weights = np.empty((len(X), 0), int), np.zeros_like(gram)
    active = np.ones(len(X), bool)
    for terms in range(1, max(OMP_TERMS) + 1):
        matches = abs(gram - sum(weights[rows, j[:, None]] * gram[j] for j in chosen.T))
        matches[rows, np.hstack([rows, chosen])] = -1
        chosen = np.column_stack([chosen, matches.argmax(axis=1)])
        system, target = gram[chosen[:, :, None], chosen[:, None]], gram[rows, chosen]
        fitted = np.linalg.solve(system + 1e-14 * np.eye(terms), target[..., None])[..., 0]
        weights[rows[active], chosen[active]] = fitted[active]
        # A row stops once its residual is shorter than 1e-6.
        active &= 1 - (fitted * target).sum(axis=1) > 1e-12
        if terms in OMP_TERMS:
            strengths = normalize(abs(weights))
            yield strengths + strengths.T


def ssc_omp(X: np.ndarray, k: int) -> Iterator[np.ndarray]:
    for affinity in omp_affinities(X):
        scale = affinity.sum(axis=1) ** -0.5
        top = len(X) - k, len(X) - 1
        vectors = linalg.eigh(scale[:, None] * affinity * scale, subset_by_index=top)[1]
        yield KMeans(k, n_init=10, random_state=0).fit_predict(normalize(vectors))


def leiden(X: np.ndarray) -> np.ndarray:
    """Leiden's modularity on 15 neighbours among 50 principal directions, as is usual for cells."""
    points = PCA(min(50, *X.shape), random_state=0).fit_transform(X)
    edges = np.transpose(kneighbors_graph(points, 15).nonzero())
    random.seed(0)
    graph = igraph.Graph(len(X), edges.tolist()).simplify()
    return np.array(graph.community_leiden("modularity", n_iterations=-1).membership)


def peers(X: np.ndarray, y: np.ndarray) -> list[float]:
    """The accuracy of KMeans, spectral clustering and SSC-OMP, and Leiden's adjusted Rand index."""
    k, dense = len(np.unique(y)), X.toarray() if sparse.issparse(X) else X
    nearest = SpectralClustering(k, affinity="nearest_neighbors", random_state=0)
    with warnings.catch_warnings(action="ignore"):
        told = (
            [KMeans(k, n_init=10, random_state=0).fit_predict(X)],
            [nearest.fit_predict(X)],
            list(ssc_omp(dense, k)),
        )
    best = [max(clustering_accuracy(y, each) for each in tries) for tries in told]
    return [*best, adjusted_rand_score(y, leiden(dense))]


def not_told(X: np.ndarray) -> tuple[cf.SubspaceClustering, bool]:
    """The fit with "auto", and whether it warned."""
    with warnings.catch_warnings(record=True, action="always") as seen:
        model = cf.SubspaceClustering(random_state=0).fit(X)
    return model, any(each.category is ConvergenceWarning for each in seen)


def compare(sets: Sequence[Labelled]) -> np.ndarray:
    """For each set: four accuracies, two adjusted Rand indices, the true and found k, a warning."""
    scores = []
    for X, y in sets:
        k, (*rivals, communities), (auto, warned) = len(np.unique(y)), peers(X, y), not_told(X)
        ours = clustering_accuracy(y, cf.SubspaceClustering(k, random_state=0).fit_predict(X))
        found = adjusted_rand_score(y, auto.labels_)
        scores.append([*rivals, ours, communities, found, k, auto.n_clusters_, warned])
    return np.array(scores)


def best_in_bold(cells: list[str]) -> list[str]:
    return [f"**{cell}**" if cell == max(cells, key=float) else cell for cell in cells]


def accuracy_row(name: str, scores: np.ndarray) -> list[str]:
    means, (k, found, warned) = scores.mean(axis=0), scores[:, 6:].T
    told = best_in_bold([f"{100 * value:.1f}" for value in means[:4]])
    indices = best_in_bold([f"{value:.2f}" for value in means[4:6]])
    if len(scores) > 1:
        return [name, *told, *indices, f"{(k == found).sum()} right"]
    return [name, *told, *indices, f"{found[0]:.0f}/{k[0]:.0f}{'?' * int(warned[0])}"]


def accuracy(args: argparse.Namespace) -> str:
    def each(names: Sequence[str]) -> dict[str, np.ndarray]:
        return {n: compare([real_sets.shuffled(*real_sets.load(n, args.data))]) for n in names}

    results = each(real_sets.CLUSTERED if args.data else ("digits",))
    if args.data:
        results["*First eight*"] = np.concatenate(list(results.values()))
        results |= (more := each(real_sets.MORE))
        results["*Ten more*"] = np.concatenate(list(more.values()))
        results["*Hopkins, first 52*"] = compare(real_sets.hopkins(args.data))
        results["*Hopkins, 53 more*"] = compare(real_sets.hopkins(args.data, "more/hopkins"))
        results |= each(FURTHER)
    if args.embeddings:
        for name, labelled in real_sets.embeddings(args.embeddings).items():
            results[name] = compare([real_sets.shuffled(*labelled)])
    header = "Set", "KMeans", "Spectral", "SSC-OMP", "ctrlfast", "Leiden", '"auto"', "k"
    k, found, warned = np.concatenate([s for s in results.values() if len(s) == 1])[:, 6:].T
    off = np.maximum(k / found, found / k) > 1.5
    return (
        table(header, [accuracy_row(name, scores) for name, scores in results.items()])
        + f"\n\nOutside Hopkins, the count is off by over 1.5× on {off.sum()} sets, of which "
        f"{warned[off].sum():.0f} warn. Of the other {(~off).sum()}, {warned[~off].sum():.0f} warn."
    )


def auto(_: argparse.Namespace) -> str:
    rng, results = np.random.default_rng(2), {0: [], 0.01: [], 0.1: []}
    for draw in range(AUTO_DRAWS):
        k, noise = 2 + draw % 19, list(results)[draw % 3]
        shape = rng.integers(40, 200, k), rng.choice([30, 50, 100, 200]), rng.integers(2, 11, k)
        X, y = make_subspaces(*shape, noise=noise, random_state=rng)
        model, warned = not_told(X)
        share = clustering_accuracy(y, model.labels_)
        results[noise].append((model.n_clusters_ == k, warned, 100 * share))
    rows = [
        (noise, len(found), *np.sum(found, 0)[:2].astype(int), f"{np.mean(found, 0)[2]:.1f}")
        for noise, found in results.items()
    ]
    return table(("Noise", "Draws", "k right", "Warnings", "Mean accuracy"), rows)


def timed(function: Callable[..., object], *args: object) -> float:
    start = time.process_time()
    function(*args)
    return time.process_time() - start


def scale_row(n: int, width: int, k: int) -> list[str]:
    """Subspaces of ranks 4 to 12 in float32, of which the last holds 0.5% of the rows, or 40."""
    small = max(n // 200, 40)
    sizes = [(n - small) // (k - 1)] * (k - 1) + [small]
    X, y = make_subspaces(sizes, width, 4 + 5 * np.arange(k) % 9, noise=0.1, random_state=0)
    X = X.astype(np.float32)
    ours, rival = cf.SubspaceClustering(k, random_state=0), KMeans(k, random_state=0)
    seconds = timed(ours.fit, X), timed(rival.fit, X)
    tracemalloc.start()
    ours.fit(X)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    cluster = np.bincount(ours.labels_[y == k - 1]).argmax()
    both, either = (
        (op(ours.labels_ == cluster, y == k - 1)).sum() for op in (np.minimum, np.maximum)
    )
    shares = [clustering_accuracy(y, model.labels_) for model in (ours, rival)]
    return [
        f"{n:,} × {width:,}, k = {k}",
        f"{seconds[0]:.1f}",
        f"{peak / 1e6:.0f}",
        f"{100 * shares[0]:.2f}",
        f"{100 * both / either:.1f}",
        f"{seconds[1]:.1f}",
        f"{100 * shares[1]:.1f}",
    ]


def scale(_: argparse.Namespace) -> str:
    header = "Rows", "Seconds", "Peak MB", "Accuracy", "Smallest cluster", "KMeans seconds"
    cases = (10**4, 128, 17), (10**6, 128, 17), (1000, 10**5, 5)
    return table((*header, "KMeans accuracy"), [scale_row(*case) for case in cases])


def many(_: argparse.Namespace) -> str:
    X, _y = make_subspaces(20, 128, [3] * 300, noise=0.1, random_state=0)
    few, most = (timed(cf.SubspaceClustering(k, random_state=0).fit, X) for k in (30, 300))
    return f"On the same 6,000 × 128 rows, k = 30 takes {few:.1f} s and k = 300 takes {most:.1f} s."


TABLES = {
    "clustering": accuracy,
    "clustering-auto": auto,
    "clustering-scale": scale,
    "clustering-many": many,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, help="the folder of public data sets")
    parser.add_argument("--embeddings", type=Path, help="what `python -m bench.embeddings` wrote")
    parser.add_argument("--only", choices=TABLES, help="make this table alone")
    parser.add_argument("--publish", action="store_true", help="put the tables in docs/results.md")
    args = parser.parse_args()
    for name in [args.only] if args.only else TABLES:
        text = TABLES[name](args)
        print(text, end="\n\n", flush=True)
        if args.publish:
            publish(name, text)


if __name__ == "__main__":
    main()
