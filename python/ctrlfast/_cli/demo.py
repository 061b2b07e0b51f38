"""`ctrlfast demo`: the paper's Figure 1 by both solvers, and real digits."""

import argparse
import time
from typing import Any

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import ctrlfast
from ctrlfast._cli import files, reports
from ctrlfast._reproduce.experiments import MSP_RANKS, Split, subspace_data


def run(args: argparse.Namespace) -> None:
    files.check_folder(args.out)
    place = files.to_gpu if args.gpu else np.asarray
    subspaces = subspace_data(MSP_RANKS, 50, alpha=0.1, noise=0.0, seed=0)[0]
    X, y = load_digits(return_X_y=True)
    X_train, X_test, y_train, y_test = train_test_split(X / 16, y, stratify=y, random_state=0)
    digits = Split(X_train, y_train), Split(X_test, y_test)
    gdmax, exact = ({"n_components": 40, "solver": solver} for solver in ("gdmax", "exact"))
    # Digits lie on no subspaces. Naming the default ridge accepts that without a warning.
    ridged = {"ridge": 1.0}
    fits: list[tuple[str, str, dict[str, Any], Split, Split, tuple[int, ...]]] = [
        ("figure-1-gdmax", "Figure 1 by the paper's GDMax", gdmax, subspaces, subspaces, ()),
        ("figure-1-exact", "Figure 1 by the exact solver", exact, subspaces, subspaces, ()),
        ("digits", "Held-out 8x8 digits by the exact solver", ridged, digits[0], digits[1], (8, 8)),
    ]

    info = ctrlfast.info()
    kernels = "CUDA" if args.gpu else f"CPU ({info['cpu_isa']}, threads: {info['threads']})"
    parts = [f"ctrlfast {ctrlfast.__version__}, on the native kernels for {kernels}"]
    print(parts[0], flush=True)
    pictures: reports.Pictures = {}
    for name, title, settings, training, test, sample_shape in fits:
        # With this backend a fit fails rather than fall back, so the first line is true.
        model = ctrlfast.CTRLMSP(**settings, backend="native", random_state=0)
        rows, start = place(training.X), time.perf_counter()
        model.fit(rows, training.y)
        seconds = time.perf_counter() - start
        text, drawn = reports.measure(model, place(test.X), test.y, sample_shape)
        parts.append(f"## {title}: fitted in {seconds:.2g} s\n\n{text}")
        print(f"\n{parts[-1]}", flush=True)
        pictures |= {f"{name}-{kind}": draw for kind, draw in drawn.items()}
    print("\n" + reports.write_report(args.out, "\n\n".join(parts), pictures))
