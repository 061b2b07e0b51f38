"""Terms on which float32 does badly, each taken to where `precision="auto"` begins to redo it."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.random import Generator

import ctrlfast as cf

VALUE_TOLERANCE, GRADIENT_TOLERANCE = 1e-4, 1e-3


def _low_rank(rng: Generator, n: int, d: int, rank: int) -> np.ndarray:
    return rng.standard_normal((n, rank)) @ rng.standard_normal((rank, d))


def _repeated(rng: Generator, n: int, d: int, rank: int) -> np.ndarray:
    return rng.standard_normal((rank, d))[np.sort(rng.integers(rank, size=n))]


def _signs(rng: Generator, n: int, d: int, rank: int) -> np.ndarray:
    """Every product has one size, so roundings add up."""
    columns = rng.integers(rank, size=d)
    return rng.choice([-1.0, 1.0], (n, rank))[
        :, np.sort(columns) if rng.random() < 0.5 else columns
    ]


def _nearly_signs(rng: Generator, n: int, d: int, rank: int) -> np.ndarray:
    """A few noisy columns make the gradient large, and leave the other roundings as they were."""
    noise = 10 ** rng.uniform(-4, -1) * rng.standard_normal((n, d)) * (rng.random(d) < 0.05)
    return _signs(rng, n, d, rank) + noise


def _levels(rng: Generator, n: int, d: int, rank: int) -> np.ndarray:
    """Signs with a few sizes of column, so the diagonal rounds otherwise than the rest."""
    return _signs(rng, n, d, rank) * rng.choice(rng.uniform(0.5, 2, rng.integers(2, 4)), d)


def _graded_columns(rng: Generator, n: int, d: int, rank: int) -> np.ndarray:
    return _low_rank(rng, n, d, rank) * np.logspace(0, -rng.uniform(0.5, 4), d)


def _graded_spectrum(rng: Generator, n: int, d: int, rank: int) -> np.ndarray:
    spectrum = np.logspace(0, -rng.uniform(1, 5), min(rank + 8, d))
    return rng.standard_normal((n, len(spectrum))) * spectrum @ rng.normal(size=(len(spectrum), d))


def _loud_rows(rng: Generator, n: int, d: int, rank: int) -> np.ndarray:
    """The square of a quiet row is near the last place of a loud one's."""
    rows = (_signs if rng.random() < 0.5 else _low_rank)(rng, n, d, rank)
    return rows * np.where(np.arange(n) % 64, rng.uniform(1e-4, 4e-4), 1)[:, None]


def _offset(rng: Generator, n: int, d: int, rank: int) -> np.ndarray:
    return np.abs(_low_rank(rng, n, d, rank)) + 10 ** rng.uniform(0, 3)


def _triangular(rng: Generator, n: int, d: int, rank: int) -> np.ndarray:
    """Its pivots are all alike, and its smallest singular value is tiny."""
    triangle = np.eye(d) - np.triu(rng.uniform(0.5, 1.1, (d, d)), 1)
    return rng.standard_normal((n, d)) @ triangle


def _collapsed(rng: Generator, n: int, d: int, rank: int) -> np.ndarray:
    rows = _low_rank(rng, n, d, rank)
    rows += 10 ** rng.uniform(-5, -1) * rng.standard_normal((n, d))
    return rows / np.linalg.norm(rows, axis=1, keepdims=True)


KINDS: dict[str, Callable[[Generator, int, int, int], np.ndarray]] = {
    "low rank": _low_rank,
    "repeated rows": _repeated,
    "signs": _signs,
    "signs of a few sizes": _levels,
    "signs, with noisy columns": _nearly_signs,
    "graded columns": _graded_columns,
    "graded spectrum": _graded_spectrum,
    "loud rows": _loud_rows,
    "large offset": _offset,
    "triangular": _triangular,
    "collapsed, with noise": _collapsed,
}
ROUTES = ("gradient", "gradient", "gradient", "value", "batch", "moment", "soft")


class Trial(NamedTuple):
    kind: str
    route: str
    shape: tuple[int, ...]
    trace: float  # of αG
    at_the_edge: bool  # it stood in float32, and is redone at under twice this α
    value_error: float
    gradient_error: float


class _Term:
    """One way to ask for ½ logdet(I + αG), and the answer from float64 eigenvalues."""

    def __init__(self, rng: Generator, Z: np.ndarray, route: str) -> None:
        self.route, self.Z, rows = route, Z, Z.astype(np.float64)
        self.weights = rng.random((len(Z), 1)) ** 4 if route == "soft" else np.ones((len(Z), 1))
        self.shared = rows * self.weights / self.weights.sum()
        self.by_rows = len(Z) < Z.shape[1] and route not in ("moment", "soft")
        moment = self.shared @ rows.T if self.by_rows else rows.T @ self.shared
        if route == "moment":
            self.Z = moment = moment.astype(np.float32)
        self.spectrum, self.basis = np.linalg.eigh(moment.astype(np.float64))

    def found(self, scale: float, precision: str) -> tuple[Any, Any]:
        options: dict[str, Any] = {"eps_sq": self.Z.shape[1] / scale, "precision": precision}
        if self.route == "value":
            return cf.coding_rate(self.Z, **options), 0
        options["return_grad"] = True
        if self.route == "moment":
            return cf.rate_from_moment(self.Z, **options)
        if self.route == "soft":
            value, (gradient, _) = cf.class_rates(self.Z, membership=self.weights, **options)
            return value[0], gradient
        copies = 8 if self.route == "batch" else 1
        value, gradient = cf.coding_rate(np.tile(self.Z, (copies, 1, 1)), **options)
        return value[0], gradient[0]

    def errors(self, scale: float, value: float, gradient: np.ndarray) -> tuple[float, float]:
        value_error = abs(2 * float(value) / np.log1p(scale * self.spectrum).sum() - 1)
        if self.route == "value":
            return value_error, 0
        exact = self.basis * (scale / (1 + scale * self.spectrum)) @ self.basis.T
        if self.route == "moment":
            exact /= 2
        else:
            exact = exact @ self.shared if self.by_rows else self.shared @ exact
        return value_error, float(np.linalg.norm(gradient - exact) / np.linalg.norm(exact))


def _log_uniform(rng: Generator, low: int, high: int) -> int:
    return int(np.exp(rng.uniform(np.log(low), np.log(high + 1))))


def trials(seed: int, largest_order: int = 400) -> Iterator[Trial]:
    """One random term at each α of a bisection for the largest at which float32 stands."""
    rng = np.random.default_rng(seed)
    kind, route = list(KINDS)[seed % len(KINDS)], ROUTES[seed % len(ROUTES)]
    order = _log_uniform(rng, 2, 16 if route == "batch" else largest_order)
    longest = (
        1024 // order if route == "batch" else max(order, min(8192, 800 * largest_order // order))
    )
    Z = KINDS[kind](rng, _log_uniform(rng, order, longest), order, _log_uniform(rng, 1, order - 1))
    if route not in ("moment", "soft") and rng.random() < 0.5:
        Z = Z.T
    term = _Term(rng, np.ascontiguousarray(rng.uniform(1, 2) * Z, np.float32), route)

    tried, stands, redone = [], 50.0, (largest := 1e6)
    for _ in range(7):
        trace = stands * (redone / stands) ** rng.uniform(0.4, 0.6)
        scale = trace / term.spectrum.sum()
        auto, narrow = term.found(scale, "auto"), term.found(scale, "float32")
        stood = all(map(np.array_equal, auto, narrow))
        stands, redone = (trace, redone) if stood else (stands, trace)
        tried.append((trace, stood, term.errors(scale, *auto)))
    for trace, stood, errors in tried:
        at_the_edge = stood and trace < redone < min(2 * trace, largest)
        yield Trial(kind, route, Z.shape, trace, at_the_edge, *errors)
