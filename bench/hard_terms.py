"""A search for terms that break the precision contract.

`ladder` takes a random term to where `precision="auto"` begins to redo it. `climb` then changes a
term a little at a time, and keeps each change that makes its error worse.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.random import Generator

from bench.hard_rows import EXACT_FAMILIES, FAMILIES
from ctrlfast._arrays import to_host
from ctrlfast._arrays.numpy import NUMPY
from ctrlfast._rates import native, terms
from ctrlfast._rates.terms import Request, Wanted

VALUE_TOLERANCE, GRADIENT_TOLERANCE = 1e-4, 1e-3
# "pooled" sums the Grams of its classes, and "class" shares its Gram with a pooled term.
ROUTES = ("alone", "value", "batch", "moment", "soft", "pooled", "class", "joint", "decoder")
FLOAT64_ERROR = 1.5e-7  # of a gradient that was computed in float64, and rounded to float32
_LEAST_NORM, _RUNGS = 1e-12, 7


class Kernels(Protocol):
    """Where the jobs of `native` run."""

    def put(self, x: Any) -> Any: ...
    def run(self, job: str, *arguments: Any) -> Any: ...


class CpuKernels:
    def put(self, x: Any) -> Any:
        return x

    def run(self, job: str, *arguments: Any) -> Any:
        return getattr(native, job)(NUMPY, *arguments)


class HardTerm(NamedTuple):
    """½ logdet(I + αG) for some rows, and one way to ask for it."""

    family: str
    route: str
    rows: np.ndarray  # float32
    weights: np.ndarray  # float32, one per row. They are all 1 unless the route is "soft".
    labels: np.ndarray  # sorted, for "pooled"
    normalize: bool = False
    mask: np.ndarray | None = None  # where the rows lie among masked ones
    trace: float = 1.0  # of αG


class Trial(NamedTuple):
    term: HardTerm
    value_error: float
    gradient_error: float
    redone: bool

    @property
    def share(self) -> float:
        """The larger error over what the contract allows, or infinity for NaN."""
        shares = [self.value_error / VALUE_TOLERANCE, self.gradient_error / GRADIENT_TOLERANCE]
        return float(np.nan_to_num(np.max(shares), nan=np.inf))

    def __repr__(self) -> str:
        term = self.term
        return (
            f"{term.family}, {term.route}, {term.rows.shape}, trace {term.trace:.0f}: "
            f"errors {self.value_error:.1e} and {self.gradient_error:.1e}"
        )


class _Exact:
    """A term's value and gradient at any α, from float64 eigenvalues."""

    def __init__(self, term: HardTerm) -> None:
        rows = term.rows.astype(np.float64)
        self.norms = np.ones((len(rows), 1))
        if term.normalize:
            self.norms = np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), _LEAST_NORM)
        self.rows = rows = rows / self.norms
        self.shared = rows * term.weights[:, None] / term.weights.sum(dtype=np.float64)
        self.by_rows = len(rows) < rows.shape[1] and term.route not in ("moment", "soft")
        self.moment = self.shared @ rows.T if self.by_rows else rows.T @ self.shared
        if term.route == "moment":
            self.moment = self.moment.astype(np.float32)
        self.spectrum, self.basis = np.linalg.eigh(self.moment.astype(np.float64))

    def value(self, scale: float) -> float:
        return float(np.log1p(scale * self.spectrum).sum() / 2)

    def operator(self, scale: float) -> np.ndarray:
        return self.basis * (scale / (1 + scale * self.spectrum)) @ self.basis.T

    def gradient(self, scale: float) -> np.ndarray:
        operator = self.operator(scale)
        return operator @ self.shared if self.by_rows else self.shared @ operator


def _request(term: HardTerm, eps_sq: float) -> Request:
    """Other terms of the call get the weight 0."""
    mask, route = term.mask, term.route

    def padded(x: np.ndarray, filler: float) -> np.ndarray:
        if mask is None:
            return x
        whole = np.full((len(mask), *x.shape[1:]), filler, x.dtype)
        whole[mask] = x
        return whole

    rows = padded(term.rows, np.nan)
    request = Request(terms.CODING_RATE, rows, eps_sq=eps_sq, normalize=term.normalize, mask1=mask)
    if route == "batch":
        return request._replace(rows1=np.tile(rows, (8, 1, 1)))
    if route == "soft":
        return request._replace(
            terms=terms.CLASS_RATES, membership=padded(term.weights, 0)[:, None]
        )
    if route in ("pooled", "class"):
        labels = term.labels * (route == "pooled")
        k, both = int(labels[-1]) + 1, terms.Terms(terms.Family(1.0), within1=terms.Family(1.0))
        chosen = np.eye(k + 1)[int(route == "class")]
        return request._replace(
            terms=both, labels1=padded(labels, -1), n_classes=k, term_weights=chosen
        )
    if route == "joint":
        half = len(rows) // 2
        masks = {} if mask is None else {"mask1": mask[:half], "mask2": mask[half:]}
        pair = {"rows1": rows[:half], "rows2": rows[half:], **masks}
        return request._replace(terms=terms.RATE_DISTANCE, term_weights=np.eye(3)[2], **pair)
    return request


def _rate(kernels: Kernels, request: Request, wanted: Wanted) -> Any:
    return kernels.run("rates", Request(*map(kernels.put, request)), wanted)


def _try_decoder(kernels: Kernels, term: HardTerm, scale: float) -> Trial:
    """One step's first moment is a tenth of HᵀZ, where H is the gradient for the loop's rows Ẑ.

    That is a difference of two terms, and so is held against the sum of their sizes.
    """
    loop, (n, d) = term.rows, term.rows.shape
    if n <= d and term.labels[-1] % 2:
        size = np.float32(2.0 ** np.round(np.log2(np.linalg.norm(loop) / np.sqrt(n))))
        codes, decoder = size * np.eye(n, d), np.pad(loop, ((0, d - n), (0, 0))).T / size
    else:
        # Ẑ stays in the span of Z, which is where the products cancel most.
        codes, decoder = 2 * loop, np.eye(d) / 2
    arrays = [np.eye(d), decoder, np.zeros((d, d)), np.zeros((d, d))]
    codes, *arrays = (kernels.put(np.ascontiguousarray(x, np.float32)) for x in (codes, *arrays))
    settings = {"eps_sq": d / scale, "rate": 0.01, "steps_taken": 0, "steps": 1, "stiefel": False}
    native.decoder_phase(codes, kernels.put(np.zeros(n, np.int64)), 1, n, *arrays, **settings)

    codes = to_host(codes).astype(np.float64)
    both = term._replace(rows=np.vstack([codes, loop]), weights=np.ones(2 * n))
    joint, own = _Exact(both).gradient(scale), _Exact(term).gradient(scale) / 2
    error = np.linalg.norm(10 * to_host(arrays[2]) - (joint[n:] - own).T @ codes)
    error /= np.linalg.norm(codes, 2) * (np.linalg.norm(joint) + np.linalg.norm(own))
    return Trial(term, 0, float(error), bool(error < FLOAT64_ERROR))


def try_term(kernels: Kernels, term: HardTerm, exact: _Exact | None = None) -> Trial:
    exact = exact or _Exact(term)
    scale = term.trace / exact.spectrum.sum()
    eps_sq = float(term.rows.shape[1] / scale)
    if term.route == "decoder":
        return _try_decoder(kernels, term, scale)
    if term.route == "value":
        request = _request(term, eps_sq)
        value = _rate(kernels, request, Wanted())[0]
        redone = value != _rate(kernels, request._replace(precision="float32"), Wanted())[0]
        return Trial(term, abs(float(value) / exact.value(scale) - 1), 0, bool(redone))

    if term.route == "moment":
        request = Request(terms.MATRICES, exact.moment, eps_sq=eps_sq)
        value, _, gradient, *_ = _rate(kernels, request, Wanted(gradient1=True))
        expected = exact.operator(scale) / 2
    else:
        value, _, first, second, _ = _rate(
            kernels, _request(term, eps_sq), Wanted(False, True, True)
        )
        gradient = first if second is None else np.vstack([first, second])
        if term.route == "batch":
            value, gradient = value[0], gradient[0]
        gradient = exact.norms * (gradient if term.mask is None else gradient[term.mask])
        expected = exact.gradient(scale)
    # With `normalize`, the contract is relative to the gradient before it is projected.
    size = np.linalg.norm(expected)
    if term.normalize:
        expected -= exact.rows * np.sum(exact.rows * expected, axis=1, keepdims=True)
    error = float(np.linalg.norm(gradient - expected) / size)
    return Trial(term, abs(float(value) / exact.value(scale) - 1), error, error < FLOAT64_ERROR)


def _log_uniform(rng: Generator, low: int, high: int) -> int:
    return int(np.exp(rng.uniform(np.log(low), np.log(high + 1))))


def _soft_weights(rng: Generator, rows: np.ndarray) -> np.ndarray:
    n, squares = len(rows), np.sum(rows.astype(np.float64) ** 2, axis=1)
    kinds = [
        rng.random(n) ** 4,
        np.exp(rng.uniform(0.1, 6) * rng.standard_normal(n)),
        np.where(np.arange(n) == squares.argmax(), 1, 10 ** rng.uniform(-6, -1)),
        np.where(squares >= np.median(squares), 1, rng.choice([0, 1e-3, 1, 1e3])),
    ]
    return kinds[rng.integers(len(kinds))]


def random_term(seed: int, largest_order: int, longest: int) -> HardTerm:
    """Seeds take the families and the routes in turn, whose numbers share no factor."""
    rng = np.random.default_rng(seed)
    family, route = list(FAMILIES)[seed % len(FAMILIES)], ROUTES[seed % len(ROUTES)]
    order = _log_uniform(rng, 2, min(largest_order, {"batch": 16, "decoder": 48}.get(route, 999)))
    longest = min(longest, {"batch": 1024 // order, "decoder": 80}.get(route, longest))
    length, rank = _log_uniform(rng, order, max(order, longest)), _log_uniform(rng, 1, order - 1)
    rows = FAMILIES[family](rng, length, order, rank)
    if family not in EXACT_FAMILIES:
        rows = rng.uniform(1, 2) * rows
    # A wide term is this one transposed, or has the family's pattern along its few rows.
    if route in ("alone", "value", "batch", "joint", "decoder") and rng.random() < 0.5:
        rows = rows.T if rng.random() < 0.5 else FAMILIES[family](rng, order, length, rank)
    rows = np.ascontiguousarray(rows, np.float32)
    n = len(rows)
    weights = _soft_weights(rng, rows) if route == "soft" else np.ones(n)
    labels = np.sort(rng.integers(_log_uniform(rng, 1, 40), size=n))
    term = HardTerm(family, route, rows, weights.astype(np.float32), labels)
    if route in ("moment", "decoder"):
        return term
    mask = rng.permutation(np.arange(n + n // 4 + 1) < n) if rng.random() < 0.2 else None
    return term._replace(normalize=bool(rng.random() < 0.2), mask=mask)


def ladder(kernels: Kernels, seed: int, largest_order: int, longest: int) -> Iterator[Trial]:
    """A random term at each α of a bisection for the largest at which float32 stands."""
    term, rng = random_term(seed, largest_order, longest), np.random.default_rng([seed, 1])
    exact, stands, redone = _Exact(term), 30.0, 1e6
    for _ in range(_RUNGS):
        trace = stands * (redone / stands) ** rng.uniform(0.4, 0.6)
        trial = try_term(kernels, term._replace(trace=trace), exact)
        stands, redone = (stands, trace) if trial.redone else (trace, redone)
        yield trial


def _changed(rng: Generator, term: HardTerm) -> HardTerm:
    rows, weights = term.rows.copy(), term.weights.copy()
    factor = np.float32(np.exp(10 ** rng.uniform(-4, 0) * rng.standard_normal()))
    i, j = np.sort(rng.integers(len(rows), size=2))
    change = rng.integers(8)
    if change <= 1:
        return term._replace(trace=term.trace * float(np.exp(0.15 * rng.standard_normal())))
    if change == 2:
        rows *= factor
    elif change == 3:
        rows[:, rng.integers(rows.shape[1])] *= factor
    elif change == 4:
        rows[i : j + 1] = rows[i]
    elif change == 5:
        rows[(rows == rows[i]).all(axis=1)] *= factor
    elif change == 6 and term.route == "soft":
        weights[i : j + 1] *= factor**4
    else:
        rows[rng.choice([i, -1])] *= factor**2
    return term._replace(rows=rows, weights=weights) if rows[weights > 0].any() else term


def climb(kernels: Kernels, start: Trial, steps: int, seed: int) -> Iterator[Trial]:
    """Each trial on the way from `start` to a larger error."""
    rng, worst = np.random.default_rng([seed, 2]), start
    for _ in range(steps):
        yield (trial := try_term(kernels, _changed(rng, worst.term)))
        worst = max(worst, trial, key=lambda t: t.share)


def search(
    kernels: Kernels, seeds: range, largest_order: int, longest: int, steps: int
) -> Iterator[Trial]:
    """A ladder for each seed, and then a climb from the worst term of each family and route."""
    worst: dict[tuple[str, bool], Trial] = {}
    for seed in seeds:
        for trial in ladder(kernels, seed, largest_order, longest):
            yield trial
            in_value = trial.value_error / VALUE_TOLERANCE == trial.share
            for key in (trial.term.family, in_value), (trial.term.route, in_value):
                worst[key] = max(worst.get(key, trial), trial, key=lambda t: t.share)
    for number, start in enumerate(worst.values()):
        yield from climb(kernels, start, steps, seeds.stop + number)
