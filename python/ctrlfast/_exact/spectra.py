"""Each class's leading eigenpairs, from its moment or its sketch, and the choice of its rank."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse

from ctrlfast._arrays import Array, asarray_like, namespace, to_host
from ctrlfast._exact.moments import Moments
from ctrlfast._stats.eigen import leading_eigenpairs, with_fixed_signs
from ctrlfast._stats.products import combine, gram
from ctrlfast._stats.ranks import ROUNDING, first_gap, numerical_rank
from ctrlfast._util.memory import check_memory

# A spectrum that fades below this share before it ends has no edge to call a rank.
_FADED = 1e-7
# Full moments above this order are first searched for a gap among a few leading eigenpairs.
_LARGE_ORDER = 400
_SEARCH_WIDTH = 96


@dataclass(frozen=True)
class ClassSpectrum:
    """The part of a class's moment S = XᵀX/n that the solver keeps."""

    values: np.ndarray  # (rank,) on the host, largest first
    vectors: Array  # (rank, D) orthonormal rows
    tail: float  # the trace of the rest
    has_gap: bool  # the rank was given, or the spectrum has an edge there
    fills_sketch: bool  # the class has more directions than the sketch could find

    def __post_init__(self) -> None:
        # With their signs fixed, the vectors do not depend on the order in which rows were summed.
        with_fixed_signs(self.vectors)

    @property
    def rank(self) -> int:
        return len(self.values)

    def cut(self, rank: int) -> "ClassSpectrum":
        """This spectrum, taken to have an edge after `rank` eigenpairs."""
        tail = self.tail + float(self.values[rank:].sum())
        return ClassSpectrum(self.values[:rank], self.vectors[:rank], tail, True, False)

    @property
    def floor(self) -> float:
        """The mean eigenvalue of the rest."""
        return self.tail / max(self.vectors.shape[1] - self.rank, 1)


def check_scale(moments: Moments, dtype: np.dtype) -> None:
    """Refuse data so faint that its squares underflow, or that an encoder of it would overflow."""
    products = np.finfo(np.float32 if moments.precision > 1e-10 else np.float64)
    mean_square, stored = moments.energies.sum() / moments.counts.sum(), np.finfo(dtype)
    least = max(float(products.tiny / products.eps), float(stored.tiny / stored.eps) ** 2)
    if mean_square < least:
        raise ValueError("X is all zero, or so small that its squares underflow: scale X up")


def class_spectra(moments: Moments, rank: Any, dtype: Any = np.float64) -> list[ClassSpectrum]:
    """The spectrum of each class, none of them empty, cut at `rank`.

    `rank` is "auto", None to keep every eigenpair, a number, or one number per class. Vectors
    recovered from a sketch have type `dtype`.
    """
    ranks = rank if np.ndim(rank) else [rank] * len(moments.counts)
    if rank is None:
        most = sum(moments.kept(j).shape[0] for j in range(len(ranks)))
        size = 16 * most * moments.n_features
        check_memory(size, f"{most} directions", "pass a rank", moments.kept(0))
    return [class_spectrum(moments, j, own, dtype) for j, own in enumerate(ranks)]


def class_spectrum(moments: Moments, j: int, rank: Any, dtype: Any) -> ClassSpectrum:
    """That of class j. The rank "gap" is "auto", but may keep nothing where there is no gap."""
    total = moments.kept(j)
    xp = namespace(total)
    n, D = int(moments.counts[j]), total.shape[1]
    trace = float(moments.energies[j]) / n

    def cut(values: Array, searched: int) -> tuple[np.ndarray, float, bool, bool]:
        return _cut(to_host(values) / n, searched, trace, (n, D), rank)

    if moments.rows[j] is not None:
        return _spectrum_of_rows(total, trace, rank)
    if moments.width is not None:
        values, weights = _nystrom(total, moments.cores[j], moments.precision)
        kept, *rest = cut(values, moments.width)
        vectors = combine(weights[: len(kept)], total, xp.empty((len(kept), D), dtype))
        return ClassSpectrum(kept, vectors, *rest)  # type: ignore[arg-type]
    for count in (_SEARCH_WIDTH, D) if D > _LARGE_ORDER and rank is not None else (D,):
        values, vectors = leading_eigenpairs(total, count)
        kept, tail, has_gap, unfinished = cut(values, count)
        if not unfinished:
            break
    return ClassSpectrum(kept, vectors[: len(kept)].copy(), tail, has_gap, False)


def _spectrum_of_rows(rows: Any, trace: float, rank: Any) -> ClassSpectrum:
    """From the Gram matrix of the rows, which are no more than the features."""
    n, D = rows.shape
    values, weights = leading_eigenpairs(products := gram(rows))
    # Copies of rows lower the rank, and show no subspace.
    products, squares = to_host(products), to_host(products.diagonal())
    copies = np.triu(squares + squares[:, None] - 2 * products <= ROUNDING * squares, 1).any(axis=0)
    kept, tail, has_gap, _ = _cut(to_host(values) / n, D, trace, (n - int(copies.sum()), D), rank)
    kept = kept[:0] if rank == "gap" and not has_gap else kept
    check_memory(8 * len(kept) * D, f"{len(kept)} directions", "pass a smaller rank", rows)
    weights = weights[: len(kept)] / asarray_like(np.sqrt(n * kept[:, None]), weights)
    if sparse.issparse(rows):
        return ClassSpectrum(kept, weights @ rows, tail, has_gap, False)
    vectors = combine(weights, rows, namespace(rows).empty((len(kept), D)))
    return ClassSpectrum(kept, vectors, tail, has_gap, False)


def _cut(
    values: np.ndarray, searched: int, trace: float, shape: tuple[int, int], rank: Any
) -> tuple[np.ndarray, float, bool, bool]:
    """The kept eigenvalues, `tail`, `has_gap`, and whether a wider search could keep more."""
    values = values[: numerical_rank(values)]
    found, full = len(values), min(shape)
    complete = found < searched or searched >= full
    if rank is None:
        kept, has_gap = found, False
    elif not isinstance(rank, str):
        kept, has_gap = min(int(rank), found), True
    elif found == 0 or (complete and found < full and values[-1] > _FADED * values[0]):
        kept, has_gap = found, True
    else:
        gap = first_gap(values, trace, *shape)
        kept, has_gap = gap or found, gap is not None
    tail = values[kept:].sum() if complete else max(trace - values[:kept].sum(), 0)
    return values[:kept], float(tail), has_gap, kept == found and not complete


def _nystrom(sketch: Array, core: Array, precision: float) -> tuple[Array, Array]:
    """Eigenvalues of sketchᵀ core⁺ sketch, and weights on the sketch's rows for its vectors."""
    xp = namespace(sketch)
    # Weaker axes would magnify the sketch's rounding errors past the eigenvalues they add.
    scales, axes = leading_eigenpairs(core, floor=max(precision, ROUNDING))
    whiten = axes / xp.sqrt(scales[:, None])
    if not len(scales):
        return scales, whiten
    # Whitening last squares the rounding of float64, which is still below that of float32.
    products = whiten @ gram(sketch) @ whiten.T if precision > 1e-10 else gram(sketch, whiten)
    values, rotation = leading_eigenpairs(products, floor=0)
    return values, rotation @ whiten / xp.sqrt(values[:, None])
