"""Figure 11 of Pai et al.: how well each model keeps the subspaces of the paper's baseline data.

python -m bench.comparison [--out FILE] [--publish]   the figure and its table
python -m bench.comparison --search                   every recipe of every baseline, on other data
"""

import argparse
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from matplotlib.figure import Figure

import ctrlfast as cf
from bench import generative, report
from bench.generative import LATENT, Recipe

DIMS, ROWS, FEATURES = (3, 4, 5), 500, 50
SEED, SEARCH_SEED = 0, 1

# Each recipe is the one with the least moment error under --search.
BASELINES = {
    "Conditional VAE": (generative.ConditionalVAE, Recipe(3e-3)),
    "Conditional VAE, learnt variance": (generative.CalibratedVAE, Recipe(1e-2)),
    "Conditional GAN": (generative.ConditionalGAN, Recipe(1e-3)),
    "InfoGAN": (generative.InfoGAN, Recipe(1e-2)),
    "GAN game": (generative.GAN, Recipe(3e-3, penalty=1.0)),
}
RATES, PENALTIES = (1e-3, 3e-3, 1e-2), (0.0, 0.1, 1.0)
HEADER = ["Rows", "Dimensions", "Energy off the subspace", "Moment error", "Cross-class cosine"]


class Rows(NamedTuple):
    X: np.ndarray
    y: np.ndarray


def make_data(seed: int) -> tuple[Rows, Rows]:
    """Rows to train on, and as many held out, from the same subspaces."""
    X, y = cf.datasets.make_subspaces(2 * ROWS, FEATURES, DIMS, random_state=seed)
    X = X.astype(np.float32)
    return Rows(X[::2], y[::2]), Rows(X[1::2], y[1::2])


def subspaces(data: Rows) -> list[np.ndarray]:
    """An orthonormal basis of each class, as rows."""
    return [
        np.linalg.svd(data.X[data.y == j].astype(float), full_matrices=False)[2][:dim]
        for j, dim in enumerate(DIMS)
    ]


def run_baseline(
    kind: type[generative.Model], recipe: Recipe, train: Rows, test: Rows, seed: int
) -> Rows:
    model = kind.trained(*train, recipe, seed)
    torch.manual_seed(seed)
    with torch.no_grad():
        X = model.imitate(*map(torch.from_numpy, test)).numpy()
    if kind is not generative.GAN:
        return Rows(X, test.y)
    # Its samples have no class, so each is given the one that suits it best.
    return Rows(X, np.argmax([((X @ basis.T) ** 2).sum(1) for basis in subspaces(train)], axis=0))


def run_all(train: Rows, test: Rows) -> Iterator[tuple[str, Rows]]:
    yield "Training data", train
    games = {
        "CTRL-MSP": cf.CTRLMSP(LATENT, random_state=SEED),
        "CTRL-SG": cf.CTRLSG(LATENT, random_state=SEED),
        "CTRL": cf.CTRL(LATENT, random_state=SEED),
    }
    for name, game in games.items():
        yield name, Rows(game.fit(*train).inverse_transform(game.transform(test.X)), test.y)
    for name, (kind, recipe) in BASELINES.items():
        yield name, run_baseline(kind, recipe, train, test, SEED)


def measure(name: str, made: Rows, truth: Rows) -> list[str]:
    """A row of the table. A class that a model never makes counts as wholly lost."""
    dims, stray, errors = [], [], []
    for j, basis in enumerate(subspaces(truth)):
        own, real = (rows.X[rows.y == j].astype(float) for rows in (made, truth))
        moment, target = own.T @ own / max(len(own), 1), real.T @ real / len(real)
        variances = np.linalg.eigvalsh(moment)
        dims.append(int((variances > 0.01 * variances[-1]).sum()))
        stray.append(1 - np.trace(basis @ moment @ basis.T) / (np.trace(moment) or 1))
        errors.append(np.linalg.norm(moment - target) / np.linalg.norm(target))
    cosine = cf.metrics.cross_class_cosine(*made) if len(set(made.y)) > 1 else np.nan
    shares = (f"{abs(np.mean(values)):.1%}" for values in (stray, errors))
    return [name, ", ".join(map(str, dims)), *shares, f"{cosine:.3f}"]


def draw(results: dict[str, Rows]) -> Figure:
    figure = Figure(figsize=(14, 7.4), layout="constrained")
    panels = figure.subplots(3, 6).reshape(-1, 2)
    for (name, rows), (left, right) in zip(results.items(), panels, strict=True):
        cosines = cf.metrics.cosine_map(*rows, max_rows=90)
        cf.plots.heatmap(cosines, ax=left, title=name.replace(", ", ",\n"))
        cf.plots.spectra(cf.metrics.class_spectra(*rows), count=12, ax=right, title="")
    return figure


def search() -> None:
    train, test = make_data(SEARCH_SEED)
    for name, (kind, _) in BASELINES.items():
        penalties = PENALTIES if issubclass(kind, generative.GAN) else (0.0,)
        for recipe in itertools.starmap(Recipe, itertools.product(RATES, penalties)):
            made = run_baseline(kind, recipe, train, test, SEARCH_SEED)
            print(" | ".join(measure(f"{name}, {recipe}", made, test)), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", type=Path, default=Path("figure-11.png"), help="the picture")
    parser.add_argument("--publish", action="store_true", help="write both into the docs")
    parser.add_argument("--search", action="store_true", help="try the baselines' recipes")
    arguments = parser.parse_args()
    out = report.DOCS / "images" / "figure-11.png" if arguments.publish else arguments.out
    if not out.parent.is_dir():
        parser.error(f"{out.parent} is not a folder")
    torch.set_num_threads(1)
    if arguments.search:
        search()
        return
    train, test = make_data(SEED)
    results = dict(run_all(train, test))
    table = report.table(HEADER, (measure(name, rows, test) for name, rows in results.items()))
    print(table)
    draw(results).savefig(out, dpi=70)
    if arguments.publish:
        report.publish("figure-11", table, "paper.md")


if __name__ == "__main__":
    main()
