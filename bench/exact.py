"""The exact solver's quality and speed, on one core.

python -m bench.exact [PART ...] [--mnist FOLDER] [--device cuda] [--publish]
"""

import argparse
import time
import warnings
from dataclasses import replace
from functools import partial

import numpy as np
from threadpoolctl import threadpool_limits

import ctrlfast as cf
from bench import exact_large, report
from bench.exact_large import cross_cosines, require
from bench.timing import median_seconds
from ctrlfast._diagnostics.cases import decoder_step
from ctrlfast._exact import iterative

DIMS = (3, 4, 5)
PAPER_DECODER_STEPS = 60_000
PARTS = ("figure1", "overlap", "noise", "mnist", "wide", "stream")


def feasible_quality(F: np.ndarray, X: np.ndarray, y: np.ndarray) -> float:
    Z = X @ F.T
    spent = max((Z[y == j] ** 2).sum(axis=1).mean() for j in np.unique(y))
    return float(cf.rate_reduction(Z / np.sqrt(spent), y, eps_sq=1.0))


def figure1() -> str:
    X, y = cf.datasets.make_subspaces(500, 50, DIMS, random_state=0)
    model = cf.CTRLMSP(40).fit(X, y)
    Z = model.transform(X)
    quality = cf.rate_reduction(Z, y, eps_sq=1.0)
    loop = model.transform(model.inverse_transform(Z))
    consistency = abs(cf.rate_distance(Z, loop, y, eps_sq=1.0))
    cosine = cross_cosines(Z, y).max()
    spectra = [np.linalg.svd(Z[y == j], compute_uv=False)[:r] for j, r in enumerate(DIMS)]
    flatness = max(np.abs(s**2 * len(s) / 500 - 1).max() for s in spectra)

    game = model._pose(model._moments(), X.dtype).game
    problem = game.problem(ridge=0.0)
    _, history, _ = iterative.maximise(problem, problem.start(spread=0.5), 1e-9)
    first, last = (1 - history[at] / game.bound for at in (0, -1))
    require(abs(quality - 3.961864) < 1e-6 and consistency < 1e-9, "Q or C is off")
    require(max(model.optimality_gap_, cosine, flatness, last) < 1e-6, "not an equilibrium")
    seconds = median_seconds(lambda: cf.CTRLMSP(40).fit(X, y))
    rows = [
        ("Q", f"{quality:.6f}"),
        ("`optimality_gap_`", f"{model.optimality_gap_:.0e}"),
        ("Size of C", f"{consistency:.0e}"),
        ("Largest cross-class cosine", f"{cosine:.0e}"),
        ("Largest relative error of σ² against n_j/d_j", f"{flatness:.0e}"),
        (f"Gap of the iterative solver alone, from a start at gap {first:.2f}", f"{last:.0e}"),
        ("Time of `fit`", f"{seconds * 1e3:.1f} ms"),
    ]
    return report.table(("Measure", "Result"), rows)


def overlap() -> str:
    rows = []
    for seed in range(3):
        X, y = cf.datasets.make_subspaces(500, 50, DIMS, alpha=0, random_state=seed)
        models = (cf.CTRLMSP(40, solver=name, random_state=0) for name in ("exact", "gdmax"))
        exact, played = (feasible_quality(model.fit(X, y).encoder_, X, y) for model in models)
        require(exact > played, "GDMax found a better encoder")
        rows.append((seed, f"{exact:.4f}", f"{played:.4f}"))
    return report.table(("Seed of the data", "Feasible Q, exact", "Feasible Q, GDMax"), rows)


def noise() -> str:
    rows = []
    for n in (500, 30):
        results = []
        for seed in range(5):
            X, y = cf.datasets.make_subspaces(n + 300, 50, DIMS, noise=0.01, random_state=seed)
            train = np.arange(len(y)) % (n + 300) < n
            models = cf.CTRLMSP(40), cf.CTRLMSP(40, rank=None, ridge=0)
            codes = [model.fit(X[train], y[train]).transform(X[~train]) for model in models]
            results.append([cross_cosines(Z, y[~train]).mean() for Z in (X[~train], *codes)])
        data, default, pure = np.mean(results, axis=0)
        worst = np.max(results, axis=0)[1]
        require(worst <= 0.03, "held-out classes are not orthogonal")
        rows.append((n, *(f"{value:.3f}" for value in (data, default, worst, pure))))
    header = ("Rows per class", "Data", "Defaults", "Defaults, worst seed", "`rank=None, ridge=0`")
    return report.table(header, rows)


def mnist(folder: str) -> str:
    X, y = cf.datasets.load_mnist(folder)
    X_test, y_test = cf.datasets.load_mnist(folder, "test")
    start = time.perf_counter()
    model = cf.CTRLMSP(150).fit(X, y)
    seconds = time.perf_counter() - start
    accuracy = model.score(X_test, y_test)
    cosine, pixels = (cross_cosines(Z, y_test).mean() for Z in (model.transform(X_test), X_test))
    require(accuracy >= 0.95 and cosine <= 0.12, "the MNIST model is poor")
    batch = np.concatenate([np.flatnonzero(y == digit)[:20] for digit in range(10)])
    schedule = PAPER_DECODER_STEPS * tuned_step_seconds(model.transform(X[batch]), model.encoder_)
    rows = [
        ("Test accuracy", f"{accuracy:.2%}"),
        ("Mean cross-class cosine of the test set", f"{cosine:.3f} (pixels: {pixels:.3f})"),
        ("Time of `fit`", f"{seconds:.1f} s"),
        (f"{PAPER_DECODER_STEPS:,} tuned PyTorch decoder steps", f"{schedule:.0f} s"),
        ("Ratio", f"{schedule / seconds:.1f}×"),
    ]
    return report.table(("Measure", "Result"), rows)


def tuned_step_seconds(codes: np.ndarray, encoder: np.ndarray) -> float:
    """One decoder step on the paper's MNIST batch, by the baseline's fastest method."""
    import torch

    from bench import baselines

    torch.set_num_threads(1)
    Z, F = torch.from_numpy(codes), torch.from_numpy(encoder)
    case = replace(decoder_step(len(Z), F.shape[1], len(F), 10), eps_sq=1.0)
    steps = (
        partial(baselines.tuned_decoder_step(Z, F, F.T.contiguous(), case, method), 1)
        for method in baselines.METHODS
    )
    return min(map(median_seconds, steps))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)}; by default all")
    parser.add_argument("--mnist", metavar="FOLDER", help="MNIST's IDX files")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu", help="for large data")
    parser.add_argument("--publish", action="store_true", help="write into docs/results.md")
    args = parser.parse_args()
    runs = {"figure1": figure1, "overlap": overlap, "noise": noise} if args.device == "cpu" else {}
    if args.mnist and args.device == "cpu":
        runs["mnist"] = lambda: mnist(args.mnist)
    runs["wide"] = lambda: exact_large.wide(args.device)
    runs["stream"] = lambda: exact_large.stream(args.device)
    if unknown := set(args.parts) - set(runs):
        parser.error(f"cannot run {', '.join(unknown)}: these options offer {', '.join(runs)}")

    # These problems break the paper's assumptions on purpose.
    warnings.filterwarnings("ignore", "The class subspaces|The encoder maps")
    warnings.filterwarnings("ignore", "(n_components|eps_sq)=.* is too")
    cf.set_num_threads(1)
    for part in args.parts or runs:
        with threadpool_limits(1):
            text = runs[part]()
        if part not in ("overlap", "noise"):
            text += f"\n\n{exact_large.hardware(args.device)}."
        print(f"{part}\n\n{text}\n", flush=True)
        if args.publish and part in ("wide", "stream"):
            report.publish(part + "-cuda" * (args.device == "cuda"), text)


if __name__ == "__main__":
    main()
