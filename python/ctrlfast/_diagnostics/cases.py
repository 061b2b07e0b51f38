"""What is checked and timed: the shapes, their inputs and their exact answers."""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from ctrlfast._arrays import Array, to_host
from ctrlfast._games import decoder
from ctrlfast._rates.api import coding_rate, rate_reduction
from ctrlfast._util.memory import check_memory

DECODER_RATE, CHECKED_STEPS = 1e-3, 5


class Errors(NamedTuple):
    """Relative errors in the Frobenius norm. An error is NaN if any number behind it is."""

    value: float
    gradient: float

    @property
    def worst(self) -> float:
        return float(np.max(self))

    def within(self, limits: "Errors") -> bool:
        return self.value <= limits.value and self.gradient <= limits.gradient


# What the docs promise for float32 at the default precision, and what float64 must do here.
LIMITS = {"float32": Errors(1e-4, 1e-3), "float64": Errors(1e-8, 1e-7)}


def relative_error(actual: Array, exact: np.ndarray) -> float:
    if actual.shape != exact.shape:
        raise ValueError(f"a result has shape {tuple(actual.shape)} in place of {exact.shape}")
    return float(np.linalg.norm(to_host(actual) - exact) / np.linalg.norm(exact))


def errors_of(actual: Sequence[Array], exact: Sequence[np.ndarray]) -> Errors:
    """Compare a value and its gradients."""
    errors = [relative_error(*pair) for pair in zip(actual, exact, strict=True)]
    return Errors(errors[0], float(np.max(errors[1:])))


def equal_runs(sizes: Sequence[int]) -> list[tuple[slice, int]]:
    """For each run of sorted classes of one size: its rows, and that size."""
    runs, start = [], 0
    for size, same in itertools.groupby(sizes):
        runs.append((slice(start, start := start + size * len(list(same))), size))
    return runs


def gaussian_rows(*shape: int, dtype: str, seed: int = 0) -> np.ndarray:
    """Rows of length 1, in random directions."""
    rows = np.random.default_rng([seed, *shape]).standard_normal(shape, np.dtype(dtype))
    rows /= np.sqrt(np.einsum("...i,...i", rows, rows))[..., None]
    return rows


@dataclass(frozen=True)
class Case:
    """Unit Gaussian rows of shape (batch, n, d). With classes the job is their rate reduction."""

    batch: int
    n: int
    d: int
    sizes: tuple[int, ...] = ()  # of the classes
    features: int = 0  # With these, the job is a decoder's step towards so many features.
    rank: int = 0  # With this, each class has so many dimensions.
    dtype: str = "float32"
    eps_sq: float = 0.5
    normalize: bool = False  # With this, the rows have many lengths, and the job normalises them.
    masked: bool = False  # With this, some rows hold NaN, and a mask leaves them out.

    @property
    def kind(self) -> Literal["rate", "reduction", "decoder"]:
        return "decoder" if self.features else "reduction" if self.sizes else "rate"

    @property
    def name(self) -> str:
        """The kind, and the sizes that it has of: batch, n, features, d and classes."""
        batch = self.batch if self.batch > 1 or not self.sizes else 0
        sizes = filter(None, [batch, self.n, self.features, self.d, len(self.sizes)])
        return f"{'normalized ' * self.normalize}{self.kind} {', '.join(map(str, sizes))}"

    @property
    def options(self) -> dict[str, Any]:
        """The arguments that the rate and the loss have in common."""
        classes = {"n_classes": len(self.sizes)} if self.sizes else {}
        return {"eps_sq": self.eps_sq, "normalize": self.normalize, **classes}

    def runs_in(self, library: str) -> bool:
        """The decoder loop works in place, which JAX arrays cannot."""
        return library != "JAX" or self.kind != "decoder"

    def check_memory(self) -> None:
        """Refuse a case whose inputs, float64 answer and baselines would not fit."""
        cells = sum(min(rows, self.d) ** 2 for rows in (self.n, *self.sizes))
        n_bytes = 8 * self.batch * (7 * self.n * self.d + 6 * cells)
        check_memory(n_bytes, f"timing {self.name}", "try a smaller shape")


def even_sizes(n: int, k: int) -> tuple[int, ...]:
    return (n // k + 1,) * (n % k) + (n // k,) * (k - n % k)


def reduction(n: int, d: int, k: int, dtype: str = "float32") -> Case:
    return Case(1, n, d, even_sizes(n, k), dtype=dtype)


def decoder_step(n: int, features: int, d: int, k: int) -> Case:
    return Case(1, n, d, even_sizes(n, k), features)


STANDARD = (
    Case(1, 50, 40),
    Case(2, 64, 256),
    Case(4096, 64, 32),
    Case(16384, 16, 64),
    Case(1024, 256, 64),
    Case(100, 100, 1024),
    Case(64, 1024, 512),
    Case(1, 2048, 1024),
    reduction(51, 40, 3),
    reduction(200, 150, 10),
    reduction(1000, 128, 10),
    reduction(1000, 128, 100),
    reduction(2000, 500, 100),
    reduction(1_000_000, 128, 1000),
    decoder_step(51, 50, 40, 3),
    decoder_step(200, 784, 150, 10),
)
# The fourth is the heads of a vision transformer.
WHOLE_STEP = tuple(
    Case(*shape, normalize=True)
    for shape in [(1, 50, 40), (2, 64, 256), (1, 1000, 128), (384, 197, 64), (4096, 64, 32)]
)


class Workload:
    """A case's inputs on the host. Rows are sorted by class, and `shuffle` is another order."""

    def __init__(self, case: Case) -> None:
        self.case = case
        self.rows = gaussian_rows(case.batch, case.n, case.d, dtype=case.dtype)
        self.labels = np.repeat(np.arange(len(case.sizes)), case.sizes or 0)
        self.shuffle = np.random.default_rng(0).permutation(case.n)
        if case.rank:
            starts = np.cumsum(case.sizes[:-1], dtype=int)
            for j, block in enumerate(np.split(self.rows, starts, 1)):
                basis = gaussian_rows(case.rank, case.d, dtype=case.dtype, seed=j)
                block[...] = block[..., : case.rank] @ basis
            self.rows /= np.linalg.norm(self.rows, axis=-1, keepdims=True)
        if case.normalize:
            self.rows *= np.random.default_rng(0).lognormal(size=(case.batch, case.n, 1))
        self.mask = None
        if case.masked:
            self.mask = np.random.default_rng(1).random((case.batch, case.n)) < 0.7
            self.mask[2:3] = False  # an entry with no rows, in batches that have a third
            self.rows[~self.mask] = np.nan

    def inputs(self, put: Callable[[np.ndarray], Array]) -> tuple[Any, Any, Any]:
        """The rows, the labels and the mask, as `put` gives them. What the case lacks is None."""
        return each(put, (self.rows, self.labels if self.case.sizes else None, self.mask))

    def rate(self, Z: Array, y: Array, mask: Array, backend: str) -> tuple[Array, Array]:
        """The value and the gradient, through the public function."""
        options = {"mask": mask, "return_grad": True, "backend": backend, **self.case.options}
        return rate_reduction(Z, y, **options) if self.case.sizes else coding_rate(Z, **options)

    @functools.cached_property
    def players(self) -> tuple[np.ndarray, np.ndarray]:
        """The encoder, and the decoder's start."""
        d, D, dtype = self.case.d, self.case.features, self.case.dtype
        return gaussian_rows(d, D, dtype=dtype), gaussian_rows(D, d, dtype=dtype, seed=1)

    def phase(
        self, run: Callable[..., None], put: Callable[[np.ndarray], Array]
    ) -> Callable[[int], Array]:
        """A function that takes steps from the start with `run`, and returns the decoder."""
        sizes, (encoder, start) = self.case.sizes, self.players
        Z, y, F, start, G, first, second = (
            put(x.copy()) for x in (self.rows[0], self.labels, encoder, *[start] * 4)
        )

        def take(steps: int) -> Array:
            G[...], first[...], second[...] = start, 0, 0
            run(
                Z, y, len(sizes), max(sizes), F, G, first, second, eps_sq=self.case.eps_sq,
                rate=DECODER_RATE, steps_taken=0, steps=steps, stiefel=False,
            )  # fmt: skip
            return G

        return take

    @functools.cached_property
    def exact(self) -> tuple[np.ndarray, ...]:
        """By the float64 reference: value and gradient, or the decoder after the checked steps."""
        if self.case.features:
            return (self.phase(decoder.decoder_phase, as_float64)(CHECKED_STEPS),)
        value, gradient = self.rate(*self.inputs(as_float64), "reference")
        return value, gradient.astype(self.case.dtype, copy=False)

    def errors(self, outputs: Sequence[Array], shuffled: bool = False) -> Errors:
        if self.case.features:
            # The distance travelled is a sum of scaled gradients.
            start = self.players[1]
            return Errors(0.0, relative_error(to_host(outputs[0]) - start, self.exact[0] - start))
        value, gradient = self.exact
        return errors_of(outputs, (value, gradient[:, self.shuffle] if shuffled else gradient))


def each(convert: Callable[[np.ndarray], Array], arrays: Sequence[Any]) -> tuple[Any, ...]:
    """The arrays converted. None stays None."""
    return tuple(None if x is None else convert(x) for x in arrays)


def as_float64(x: np.ndarray) -> np.ndarray:
    return x.astype(np.float64, copy=False) if x.dtype.kind == "f" else x


workload_of = functools.lru_cache(maxsize=1)(Workload)
