"""`ctrlfast reproduce`: Figures 1 to 10 of Pai et al., each with a table of its numbers."""

import argparse
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ctrlfast import metrics, plots
from ctrlfast._cli.experiments import Experiments, Split, table_line
from ctrlfast._cli.reports import Pictures, write_report
from ctrlfast._util.extras import require
from ctrlfast._util.table import format_table

# The lines of a figure's table, and its pictures by the end of their file's name.
Drawn = tuple[list[dict[str, Any]], Pictures]

_NETWORK_FIGURES = {4, 5}
_NOISE_LEVELS = (0.0, 1e-6, 1e-4, 1e-2, 1.0)


def run(args: argparse.Namespace) -> None:
    schedule = {"epochs": args.epochs, "decoder_steps": args.decoder_steps}
    schedule = {name: value for name, value in schedule.items() if value is not None}
    if args.solver == "exact" and schedule:
        raise ValueError("--epochs and --decoder-steps belong to --solver gdmax")
    if _NETWORK_FIGURES.intersection(args.figures):
        if args.solver == "exact":
            raise ValueError("Figures 4 and 5 train networks, which have no exact solver")
        require("torch", "torch", "Each of Figures 4 and 5")
    experiments = Experiments(args.solver, args.seed, args.mnist, schedule)
    # Whatever can fail does so before the first fit.
    require("matplotlib.figure", "plot", "Drawing the figures")
    if {3, *_NETWORK_FIGURES}.intersection(args.figures):
        _ = experiments.mnist
    args.out.mkdir(parents=True, exist_ok=True)

    for number in dict.fromkeys(args.figures):
        title, make = FIGURES[number]
        rows, pictures = make(experiments)
        table = format_table(list(rows[0]), [list(row.values()) for row in rows])
        text = f"Figure {number}: {title} (solver {args.solver})\n\n{table}"
        pictures = {f"figure-{number}{ending}": draw for ending, draw in pictures.items()}
        written = write_report(args.out, text, pictures, f"figure-{number}")
        print(f"{text}\n\n{written}\n", flush=True)


def _sweep(fit: Callable, name: str, values: Sequence[float], **fixed: int) -> Drawn:
    """One fit per value of the setting `name`: a line of the table, and a row of panels."""
    fits = [fit(**{name: value}, **fixed) for value in values]
    grid, rows = plots._panels(len(fits), 4 if len(fits[0][0].ranks) > 1 else 3), []
    for value, (report, numbers), axes in zip(values, fits, grid, strict=True):
        plots._draw_report(report, axes, f", {name} = {value:g}" if len(values) > 1 else "")
        rows.append({name: f"{value:g}", **numbers})
    return rows, {"": lambda: grid[0, 0].figure}


def _on_test_images(model: Any, test: Split) -> Drawn:
    report = metrics.evaluate(model, *test)
    cosines = {"data cosine": report.data_cross_class_cosine, "cosine": report.cross_class_cosine}
    row = table_line(report, cosines | {"accuracy": report.accuracy})
    each_digit = test[0][np.unique(test[1], return_index=True)[1]]
    decoded = plots.decoded(each_digit, model.inverse_transform(model.transform(each_digit)))
    return [row], {"": lambda: plots.report(report), "-decoded": lambda: decoded}


def _losses(experiments: Experiments) -> Drawn:
    history = experiments.network_mnist.history_
    steps = np.arange(len(history["Q"]))
    rows = [
        {
            "steps": f"{part[0] + 1} to {part[-1] + 1}",
            "mean Q": history["Q"][part].mean(),
            "mean C": history["C"][part].mean(),
            "deviation of C": history["C"][part].std(),
        }
        for part in np.array_split(steps, min(4, len(steps)))
    ]
    return rows, {"": lambda: plots.history(history)}


FIGURES: dict[int, tuple[str, Callable[[Experiments], Drawn]]] = {
    1: ("CTRL-MSP on three subspaces", lambda e: _sweep(e.msp, "noise", [0.0])),
    2: ("CTRL-MSP with noise", lambda e: _sweep(e.msp, "noise", [1e-2])),
    3: ("CTRL-MSP on MNIST's test images", lambda e: _on_test_images(e.linear_mnist(), e.mnist[1])),
    4: ("CTRL-SG's objectives while it trains on MNIST", _losses),
    5: ("CTRL-SG on MNIST's test images", lambda e: _on_test_images(e.network_mnist, e.mnist[1])),
    6: ("CTRL-SSP on one subspace", lambda e: _sweep(e.ssp, "noise", [0.0])),
    # The paper's text ends this sweep at d = 50, and its caption at 60.
    7: ("CTRL-SSP as d varies", lambda e: _sweep(e.ssp, "d", [10, 20, 40, 50, 60], D=40)),
    8: ("CTRL-SSP as noise grows", lambda e: _sweep(e.ssp, "noise", _NOISE_LEVELS)),
    9: ("CTRL-MSP as d varies", lambda e: _sweep(e.msp, "d", [20, 30, 40, 60])),
    10: ("CTRL-MSP as noise grows", lambda e: _sweep(e.msp, "noise", _NOISE_LEVELS)),
}
