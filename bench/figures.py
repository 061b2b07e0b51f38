"""Print the paper's tables for both solvers, and refresh those that docs/paper.md shows."""

import argparse
import io
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import colormaps
from PIL import Image
from scipy.spatial import KDTree

from bench import report
from ctrlfast._cli.experiments import Experiments
from ctrlfast._cli.reproduce import FIGURES
from ctrlfast._util.table import format_table

NETWORKS = (4, 5)
PUBLISHED_TABLES = (1, 3, 6)
PUBLISHED_PICTURES = ("1", "1-exact", "3-decoded", "3-exact-decoded", "6")


def save_small(picture: Any, name: str) -> None:
    """Heat maps are mostly speckle, so a short palette makes the files several times smaller.

    The palette is fixed, since an adaptive one rounds small cosines to white.
    """
    scales = {"gray": 32} if name.endswith("decoded") else {"Blues": 24, "gray": 8, "tab10": 10}
    colours = np.vstack([colormaps[m](np.linspace(0, 1, n), bytes=True) for m, n in scales.items()])
    full = io.BytesIO()
    picture.savefig(full, format="png", dpi=64 if picture.get_figheight() > 10 else 90)
    pixels = np.asarray(Image.open(full).convert("RGB"))
    nearest = KDTree(colours[:, :3]).query(pixels)[1]
    small = Image.fromarray(nearest.astype(np.uint8))
    small.putpalette(colours[:, :3].tobytes())
    small.save(report.DOCS / "images" / f"{name}.png", optimize=True)


def refresh(number: int, solvers: list[Experiments]) -> None:
    lines = []
    for experiments in solvers[:1] if number in NETWORKS else solvers:
        rows, pictures = FIGURES[number][1](experiments)
        solver = experiments.solver
        lines += rows if number in NETWORKS else [{"solver": solver, **row} for row in rows]
        for suffix, draw in pictures.items():
            if (name := f"{number}{'-exact' * (solver == 'exact')}{suffix}") in PUBLISHED_PICTURES:
                save_small(draw(), f"figure-{name}")
    text = format_table(list(lines[0]), [list(line.values()) for line in lines])
    print(f"Figure {number}\n\n{text}\n", flush=True)
    if number in PUBLISHED_TABLES:
        report.publish(f"figure-{number}", text, "paper.md")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("figures", nargs="+", type=int, choices=FIGURES)
    parser.add_argument("--mnist", type=Path, metavar="FOLDER")
    args = parser.parse_args()
    solvers = [Experiments(solver, mnist_folder=args.mnist) for solver in ("gdmax", "exact")]
    for number in args.figures:
        refresh(number, solvers)


if __name__ == "__main__":
    main()
