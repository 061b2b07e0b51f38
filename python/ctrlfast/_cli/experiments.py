"""The paper's data, settings and fits."""

from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from sklearn import datasets as sklearn_datasets

import ctrlfast as cf
from ctrlfast.metrics import Report, evaluate

ROWS_PER_CLASS = 500
MSP_RANKS = (3, 4, 5)
SSP_RANK = 10

_MNIST_SCHEDULE = {"batch_size": 200, "epochs": 1, "decoder_steps": 200}
_MNIST_TRAINING_ROWS = 60_000

Split = tuple[np.ndarray, np.ndarray]  # rows and their labels


def subspace_data(
    ranks: tuple[int, ...], n_features: int, alpha: float, noise: float, seed: int
) -> tuple[Split, Split]:
    """Training and held-out rows on the same subspaces."""
    X, y = cf.datasets.make_subspaces(
        2 * ROWS_PER_CLASS, n_features, ranks, alpha=alpha, noise=noise, random_state=seed
    )
    return (X[::2], y[::2]), (X[1::2], y[1::2])


def table_line(report: Report, more: dict[str, Any]) -> dict[str, Any]:
    """The numbers that every figure gives, around `more`. Without classes Q is the coding rate."""
    Q = report.feasible_rate_reduction if len(report.ranks) > 1 else report.coding_rate
    return {"Q": Q, "C": report.consistency, **more, "residual": np.median(report.residuals)}


def _edge(held_out: Report, true_ranks: tuple[int, ...]) -> float:
    """The least σ_r / σ_{r+1} of a class's held-out codes, at its true rank r."""
    edges = [
        values[rank - 1] / values[rank]
        for values, rank in zip(held_out.spectra.values(), true_ranks, strict=True)
        if len(values) > rank and values[rank] > 1e-12 * values[0]
    ]
    return float(min(edges, default=np.inf))


@dataclass
class Experiments:
    """Fits with one solver and seed. `schedule` replaces some of the paper's settings.

    `msp` and `ssp` give the report on their training rows, and a line of the figure's table.
    """

    solver: str = "gdmax"
    seed: int = 0
    mnist_folder: Path | None = None
    schedule: dict[str, Any] = field(default_factory=dict)

    def msp(self, d: int = 40, noise: float = 0.0) -> tuple[Report, dict[str, Any]]:
        """Section 5.3. The estimator's defaults are the paper's schedule."""
        training, fresh = subspace_data(MSP_RANKS, 50, 0.1, noise, self.seed)
        model = cf.CTRLMSP(d, solver=self.solver, **self._settings()).fit(*training)
        report, held_out = evaluate(model, *training), evaluate(model, *fresh)
        more = {
            "gap": report.optimality_gap,
            "data cosine": report.data_cross_class_cosine,
            "cosine": report.cross_class_cosine,
            "held-out cosine": held_out.cross_class_cosine,
            "edge": _edge(held_out, MSP_RANKS),
        }
        return report, table_line(report, more)

    def ssp(self, d: int = 40, noise: float = 0.0, D: int = 50) -> tuple[Report, dict[str, Any]]:
        """Appendix C.2.3, with D features."""
        (X, _), (fresh, _) = subspace_data((SSP_RANK,), D, 0, noise, self.seed)
        model = cf.CTRLSSP(d, solver=self.solver, **self._settings()).fit(X)
        report = evaluate(model, X)
        ratios = report.spectra[0][:SSP_RANK] / report.data_spectra[0][:SSP_RANK]
        more = {
            "gap": report.optimality_gap,
            "least ratio": ratios.min(),
            "greatest ratio": ratios.max(),
            "edge": _edge(evaluate(model, fresh), (SSP_RANK,)),
        }
        return report, table_line(report, more)

    def linear_mnist(self) -> Any:
        """Section 5.4."""
        settings = self._settings(**_MNIST_SCHEDULE)
        return cf.CTRLMSP(150, solver=self.solver, **settings).fit(*self.mnist[0])

    @cached_property
    def network_mnist(self) -> Any:
        """Section 5.5. Figures 4 and 5 share this fit."""
        settings = self._settings(**_MNIST_SCHEDULE, encoder_lr=1e-2, decoder_lr=1e-3)
        return cf.CTRLSG(150, warmup_epochs=0, **settings).fit(*self.mnist[0])

    @cached_property
    def mnist(self) -> tuple[Split, Split]:
        """The training and the test images."""
        if (folder := self.mnist_folder) is not None:
            return cf.datasets.load_mnist(folder), cf.datasets.load_mnist(folder, "test")
        try:
            X, y = sklearn_datasets.fetch_openml(
                "mnist_784", version=1, return_X_y=True, as_frame=False, parser="liac-arff"
            )
        except OSError as error:
            raise OSError(
                f"cannot download MNIST ({error}): name a folder of its IDX files with --mnist"
            ) from error
        X, y, n = X.astype(np.float32) / 255, y.astype(np.int64), _MNIST_TRAINING_ROWS
        return (X[:n], y[:n]), (X[n:], y[n:])

    def _settings(self, **paper: Any) -> dict[str, Any]:
        return {**paper, **self.schedule, "random_state": self.seed}
