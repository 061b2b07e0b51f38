"""Ω, the random matrix of a sketch. A narrower Ω is the first rows of a wider one.

Saved sketches depend on these values. NumPy freezes a bit generator's raw stream, and not its
distributions.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ctrlfast._arrays import Array, asarray_like
from ctrlfast._data.rows import spans
from ctrlfast._stats.products import inner, row_energies

# A prime, so that columns which matter together, as those of an image do, fall apart when folded.
_FOLD_WIDTH, _FOLDS = 509, 4
FOLDED_FROM = 16 * _FOLD_WIDTH
_ROWS_AT_ONCE, _CACHED_ENTRIES = 128, 2**17


def probes(seed: int, width: int, n_features: int) -> np.ndarray:
    """Uniform random bytes."""
    size = width * n_features
    words = np.random.PCG64(seed).random_raw(-(-size // 8)).astype("<u8", copy=False)
    return words.view(np.int8)[:size].reshape(width, n_features)


@dataclass(frozen=True)
class Omega:
    """`probes`, or if `folded` a product of two small ones, which costs little more than a read.

    A row is then cut into pieces, a few random sums of the pieces are taken, and those are probed:
    Ω[i, (piece, column)] = Σ_t second[i, t, column]·first[t, piece].
    """

    seed: int
    width: int
    n_features: int
    folded: bool

    @cached_property
    def _parts(self) -> tuple[np.ndarray, np.ndarray]:
        # Weights of like size keep any piece from fading. All products are exact in float32.
        raw = probes(self.seed + 1, _FOLDS, -(-self.n_features // _FOLD_WIDTH)).astype(np.float32)
        second = probes(self.seed, self.width, _FOLDS * _FOLD_WIDTH).astype(np.float32)
        return (raw + np.copysign(64, raw)) / 256, second

    @cached_property
    def matrix(self) -> np.ndarray:
        """(width, D)"""
        if not self.folded:
            return probes(self.seed, self.width, self.n_features)
        first, second = self._parts
        whole = first.T @ second.reshape(self.width, _FOLDS, _FOLD_WIDTH)
        return whole.reshape(self.width, -1)[:, : self.n_features]

    def project(self, X: Array, dtype: np.dtype) -> tuple[Array, np.ndarray]:
        """X Ωᵀ, computed in `dtype`, and on the host each row's sum of squares."""
        if not (self.folded and isinstance(X, np.ndarray)):
            return inner(X, asarray_like(self.matrix, X), dtype), row_energies(X, dtype)
        first, second = (part.astype(dtype) for part in self._parts)
        pieces, rest = divmod(self.n_features, _FOLD_WIDTH)
        projected, energies = np.empty((len(X), self.width), dtype), np.empty(len(X))
        for span in spans(len(X), _ROWS_AT_ONCE):
            block, squares = X[span], energies[span]
            folds = np.empty((len(block), _FOLDS, _FOLD_WIDTH), dtype)
            # The sum of squares brings a few rows into the cache, where the fold finds them.
            for part in spans(len(block), max(1, _CACHED_ENTRIES // self.n_features)):
                rows = np.ascontiguousarray(block[part], dtype)
                squares[part] = (rows[:, None] @ rows[:, :, None]).ravel()
                cut = rows[:, : pieces * _FOLD_WIDTH].reshape(len(rows), pieces, _FOLD_WIDTH)
                np.matmul(first[:, :pieces], cut, out=folds[part])
            folds[:, :, :rest] += first[:, -1:] * block[:, None, pieces * _FOLD_WIDTH :]
            projected[span] = folds.reshape(len(block), -1) @ second.T
        return projected, energies
