"""Each figure's table and pictures."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ctrlfast import metrics, plots
from ctrlfast._cli.reproduce.experiments import Experiments, MeasuredFit, Split

_NOISE_LEVELS = (0.0, 1e-6, 1e-4, 1e-2, 1.0)


class Drawn(NamedTuple):
    rows: list[dict[str, Any]]
    pictures: dict[str, Any]  # by the end of their file's name


def msp_numbers(fitted: MeasuredFit) -> dict[str, Any]:
    return {
        "Q": fitted.training.feasible_rate_reduction,
        "C": fitted.training.consistency,
        "gap": fitted.training.optimality_gap,
        "data cosine": fitted.training.data_cross_class_cosine,
        "cosine": fitted.training.cross_class_cosine,
        "held-out cosine": fitted.held_out.cross_class_cosine,
        "edge": fitted.edge,
        "residual": np.median(fitted.training.residuals),
    }


def ssp_numbers(fitted: MeasuredFit) -> dict[str, Any]:
    report, [rank] = fitted.training, fitted.true_ranks
    ratios = report.spectra[0][:rank] / report.data_spectra[0][:rank]
    return {
        "Q": report.coding_rate,
        "C": report.consistency,
        "gap": report.optimality_gap,
        "least ratio": ratios.min(),
        "greatest ratio": ratios.max(),
        "edge": fitted.edge,
        "residual": np.median(report.residuals),
    }


def _sweep(fit: Callable, name: str, values: Sequence[float], **fixed: int) -> Drawn:
    """One fit per value of the setting `name`: a line of the table, and a row of panels."""
    fits = [fit(**{name: value}, **fixed) for value in values]
    labelled = len(fits[0].true_ranks) > 1
    numbers = msp_numbers if labelled else ssp_numbers
    grid = plots._panels(len(fits), 4 if labelled else 3)
    rows = []
    for value, one, axes in zip(values, fits, grid, strict=True):
        plots._draw_report(one.training, axes, f", {name} = {value:g}" if len(values) > 1 else "")
        rows.append({name: f"{value:g}", **numbers(one)})
    return Drawn(rows, {"": grid[0, 0].figure})


def _on_test_images(model: Any, test: Split) -> Drawn:
    report = metrics.evaluate(model, *test)
    row = {
        "Q": report.feasible_rate_reduction,
        "C": report.consistency,
        "data cosine": report.data_cross_class_cosine,
        "cosine": report.cross_class_cosine,
        "accuracy": report.accuracy,
        "residual": np.median(report.residuals),
    }
    each_digit = test.X[np.unique(test.y, return_index=True)[1]]
    decoded = plots.decoded(each_digit, model.inverse_transform(model.transform(each_digit)))
    return Drawn([row], {"": plots.report(report), "-decoded": decoded})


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
    return Drawn(rows, {"": plots.history(history)})


FIGURES: dict[int, tuple[str, Callable[[Experiments], Drawn]]] = {
    1: ("CTRL-MSP on three subspaces", lambda e: _sweep(e.msp, "noise", [0.0])),
    2: ("CTRL-MSP with noise", lambda e: _sweep(e.msp, "noise", [1e-2])),
    3: ("CTRL-MSP on MNIST's test images", lambda e: _on_test_images(e.linear_mnist(), e.mnist[1])),
    4: ("CTRL-SG's objectives while it trains on MNIST", _losses),
    5: ("CTRL-SG on MNIST's test images", lambda e: _on_test_images(e.network_mnist, e.mnist[1])),
    6: ("CTRL-SSP on one subspace", lambda e: _sweep(e.ssp, "noise", [0.0])),
    # The paper's text ends this sweep at d = 50, and its caption at 60.
    7: ("CTRL-SSP as d varies", lambda e: _sweep(e.ssp, "d", [10, 20, 40, 50, 60], n_features=40)),
    8: ("CTRL-SSP as noise grows", lambda e: _sweep(e.ssp, "noise", _NOISE_LEVELS)),
    9: ("CTRL-MSP as d varies", lambda e: _sweep(e.msp, "d", [20, 30, 40, 60])),
    10: ("CTRL-MSP as noise grows", lambda e: _sweep(e.msp, "noise", _NOISE_LEVELS)),
}
