"""`ctrlfast demo`: the paper's Figure 1 by both solvers, real digits, and rows with no labels."""

import argparse
import time

from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from sklearn.utils import shuffle

import ctrlfast
from ctrlfast import metrics, plots
from ctrlfast._cli import files, reports
from ctrlfast._cli.experiments import MSP_RANKS, subspace_data
from ctrlfast.datasets import make_subspaces


def run(args: argparse.Namespace) -> None:
    files.check_folder(args.out)
    subspaces = subspace_data(MSP_RANKS, 50, alpha=0.1, noise=0.0, seed=0)[0]
    X, y = load_digits(return_X_y=True)
    X_train, X_test, y_train, y_test = train_test_split(X / 16, y, stratify=y, random_state=0)
    digits, figure_1 = ((X_train, y_train), (X_test, y_test), (8, 8)), (subspaces, subspaces, ())
    fits = [
        ("figure-1-gdmax", "Figure 1 by the paper's GDMax", 40, "gdmax", *figure_1),
        ("figure-1-exact", "Figure 1 by the exact solver", 40, "exact", *figure_1),
        ("digits", "Held-out 8x8 digits by the exact solver", None, "auto", *digits),
    ]

    info = ctrlfast.info()
    kernels = "CUDA" if args.gpu else f"CPU ({info['cpu_isa']}, threads: {info['threads']})"
    parts = [f"ctrlfast {ctrlfast.__version__}, on the native kernels for {kernels}"]
    print(parts[0], flush=True)
    pictures: reports.Pictures = {}
    for name, title, d, solver, (X, y), (X_test, y_test), sample_shape in fits:
        # With this backend a fit fails rather than fall back, so the first line is true.
        model = ctrlfast.CTRLMSP(d, solver=solver, backend="native", random_state=0)
        rows, start = files.placed(X, args.gpu), time.perf_counter()
        model.fit(rows, y)
        seconds = time.perf_counter() - start
        text, drawn = reports.measure(model, files.placed(X_test, args.gpu), y_test, sample_shape)
        parts.append(f"## {title}: fitted in {seconds:.2g} s\n\n{text}")
        print(f"\n{parts[-1]}", flush=True)
        pictures |= {f"{name}-{kind}": draw for kind, draw in drawn.items()}
    text, drawn = _without_labels(args.gpu)
    print(f"\n{text}", flush=True)
    print("\n" + reports.write_report(args.out, "\n\n".join([*parts, text]), pictures | drawn))


def _without_labels(gpu: bool) -> tuple[str, reports.Pictures]:
    """Cluster shuffled rows, then play the game on the clusters. The classes only judge it."""
    X, y = make_subspaces([400, 250, 150, 80], 50, [3, 8, 5, 4], noise=0.001, random_state=0)
    X, y = shuffle(X, y, random_state=0)
    rows, start = files.placed(X, gpu), time.perf_counter()
    clusters = ctrlfast.SubspaceClustering(backend="native", random_state=0).fit(rows)
    model = ctrlfast.CTRLMSP(40, backend="native", random_state=0).fit(rows, clusters.labels_)
    seconds = time.perf_counter() - start
    report = metrics.evaluate(model, rows, clusters.labels_)
    before, after = (metrics.cross_class_cosine(Z, y) for Z in (rows, model.transform(rows)))
    parts = [
        f"## From unlabelled rows to orthogonal codes: fitted in {seconds:.2g} s",
        clusters.summary(),
        f"The clusters match {metrics.clustering_accuracy(y, clusters.labels_):.1%} of the hidden "
        f"labels. CTRLMSP on them takes the mean |cos| between classes from {before:.3f} to "
        f"{after:.3f}.",
    ]
    return "\n\n".join(parts), {
        "unlabelled-clusters": lambda: plots.clusters(clusters),
        "unlabelled-report": lambda: plots.report(report),
    }
