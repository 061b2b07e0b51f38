"""SubspaceClustering beside KMeans, spectral clustering and SSC-OMP: accuracy, "auto" and scale.

    python -m bench.clustering --data FOLDER --embeddings FOLDER [--only NAME] [--publish]

The folders are those of `bench.real_sets`. Without them, digits is the only real set.
"""

import argparse
import time
import tracemalloc
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
from scipy import linalg
from sklearn.cluster import KMeans, SpectralClustering
from sklearn.preprocessing import normalize

import ctrlfast as cf
from bench import real_sets
from bench.real_sets import Labelled
from bench.report import publish, table
from ctrlfast.datasets import make_subspaces
from ctrlfast.metrics import clustering_accuracy

AUTO_DRAWS = 38
OMP_TERMS = (5, 10)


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


def compare(sets: Sequence[Labelled]) -> np.ndarray:
    """Mean accuracy in percent of the three rivals, of ours, and of ours with "auto"; and its k."""
    scores = []
    for X, y in sets:
        k = len(np.unique(y))
        auto = cf.SubspaceClustering(random_state=0).fit(X)
        nearest = SpectralClustering(k, affinity="nearest_neighbors", random_state=0)
        with warnings.catch_warnings(action="ignore"):
            rivals = [
                [KMeans(k, n_init=10, random_state=0).fit_predict(X)],
                [nearest.fit_predict(X)],
                list(ssc_omp(X, k)),
            ]
        ours = [cf.SubspaceClustering(k, random_state=0).fit_predict(X)], [auto.labels_]
        best = [max(clustering_accuracy(y, each) for each in tries) for tries in (*rivals, *ours)]
        scores.append([*(100 * np.array(best)), k, auto.n_clusters_])
    return np.array(scores)


def accuracy_row(name: str, scores: np.ndarray) -> list[str]:
    *accuracies, auto, k, found = scores.mean(axis=0)
    cells = [f"{value:.1f}" for value in accuracies]
    top = max(cells, key=float)
    right = (scores[:, -2] == scores[:, -1]).sum()
    count = f"{found:.0f} for {k:.0f}" if len(scores) == 1 else f"right on {right} of {len(scores)}"
    return [name, *(f"**{cell}**" if cell == top else cell for cell in cells), f"{auto:.1f}", count]


def accuracy(args: argparse.Namespace) -> str:
    names = real_sets.CLUSTERED if args.data else ("digits",)
    results = {
        name: compare([real_sets.shuffled(*real_sets.load(name, args.data))]) for name in names
    }
    if args.data:
        results["Mean of these"] = np.concatenate(list(results.values()))
        results["Hopkins, 52 sequences"] = compare(real_sets.hopkins(args.data))
    if args.embeddings:
        for name, labelled in real_sets.embeddings(args.embeddings).items():
            results[name] = compare([real_sets.shuffled(*labelled)])
    sizes, ranks = [40, 400, 100, 200, 60], [2, 12, 5, 8, 3]
    results["Ranks 2 to 12 in R⁵⁰, noise 0.1"] = compare(
        [make_subspaces(sizes, 50, ranks, noise=0.1, random_state=seed) for seed in range(3)]
    )
    results["Five of rank 6 in R⁹"] = compare(
        [make_subspaces(200, 9, [6] * 5, random_state=seed) for seed in range(3)]
    )
    header = "Set", "KMeans", "Spectral", "SSC-OMP", "ctrlfast", 'With "auto"', 'k by "auto"'
    return table(header, [accuracy_row(name, scores) for name, scores in results.items()])


def auto(_: argparse.Namespace) -> str:
    rng, results = np.random.default_rng(2), {0: [], 0.01: [], 0.1: []}
    for draw in range(AUTO_DRAWS):
        k, noise = 2 + draw % 19, list(results)[draw % 3]
        shape = rng.integers(40, 200, k), rng.choice([30, 50, 100, 200]), rng.integers(2, 11, k)
        X, y = make_subspaces(*shape, noise=noise, random_state=rng)
        model = cf.SubspaceClustering(random_state=0).fit(X)
        results[noise].append((model.n_clusters_ == k, clustering_accuracy(y, model.labels_)))
    rows = [
        (noise, len(found), sum(right for right, _ in found), f"{100 * np.mean(found, 0)[1]:.1f}")
        for noise, found in results.items()
    ]
    return table(("Noise", "Draws", "k right", "Mean accuracy"), rows)


def timed(function: Callable[..., object], *args: object) -> float:
    start = time.perf_counter()
    function(*args)
    return time.perf_counter() - start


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
    cases = (10**4, 128, 17), (10**5, 128, 17), (10**6, 128, 17), (1000, 10**5, 5)
    return table((*header, "KMeans accuracy"), [scale_row(*case) for case in cases])


TABLES = {"clustering": accuracy, "clustering-auto": auto, "clustering-scale": scale}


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
