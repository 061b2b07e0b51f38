"""`ctrlfast reproduce`: Figures 1 to 10 of Pai et al., each with a table of its numbers."""

import argparse
from pathlib import Path

from ctrlfast._util.atomic import atomic_write
from ctrlfast._util.extras import require
from ctrlfast._util.table import format_table

_NETWORK_FIGURES = {4, 5}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("figures", nargs="+", type=int, choices=range(1, 11), metavar="FIGURE", help="1 to 10")
    add(
        "--solver",
        choices=("gdmax", "exact"),
        default="gdmax",
        help="the paper's schedule (default), or the exact equilibrium of the linear games",
    )
    add("-o", "--out", type=Path, default=Path("figures"), help="a folder (default: figures)")
    add(
        "--mnist",
        type=Path,
        metavar="FOLDER",
        help="MNIST's IDX files, for Figures 3 to 5 (default: a download, cached)",
    )
    add("--seed", type=int, default=0, help="of the data and the models (default: 0)")
    add("--epochs", type=int, help="in place of the paper's number")
    add("--decoder-steps", type=int, help="in place of the paper's number")


def run(args: argparse.Namespace) -> None:
    from ctrlfast._cli.reproduce.experiments import Experiments
    from ctrlfast._cli.reproduce.figures import FIGURES

    numbers = list(dict.fromkeys(args.figures))
    schedule = {name: getattr(args, name) for name in ("epochs", "decoder_steps")}
    schedule = {name: value for name, value in schedule.items() if value is not None}
    if args.solver == "exact" and schedule:
        raise ValueError("--epochs and --decoder-steps belong to --solver gdmax")
    if _NETWORK_FIGURES.intersection(numbers):
        if args.solver == "exact":
            raise ValueError("Figures 4 and 5 train networks, which have no exact solver")
        require("torch", "torch", "Each of Figures 4 and 5")
    experiments, out = Experiments(args.solver, args.seed, args.mnist, schedule), args.out
    # Whatever can fail does so before the first fit.
    require("matplotlib.figure", "plot", "Drawing the figures")
    if {3, *_NETWORK_FIGURES}.intersection(numbers):
        _ = experiments.mnist
    out.mkdir(parents=True, exist_ok=True)

    for number in numbers:
        title, make = FIGURES[number]
        rows, pictures = make(experiments)
        table = format_table(list(rows[0]), [list(row.values()) for row in rows])
        text = f"Figure {number}: {title} (solver {experiments.solver})\n\n{table}\n"
        print(text, flush=True)
        with atomic_write(out / f"figure-{number}.md") as file:
            file.write(text.encode())
        for suffix, picture in pictures.items():
            path = out / f"figure-{number}{suffix}.png"
            with atomic_write(path) as file:
                picture.savefig(file, format="png")
            print(f"Wrote {path}")
        print()
