"""Cosines, spectra and residuals of labelled rows."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ctrlfast._arrays import Array, to_host
from ctrlfast._data.parameters import check_integer
from ctrlfast._data.rows import local, row_blocks, split_classes, take_rows
from ctrlfast._data.validation import check_matrix
from ctrlfast._stats.eigen import leading_eigenpairs, squares
from ctrlfast._stats.ranks import energy_rank
from ctrlfast._util.memory import check_memory

_SAMPLE_ENTRIES = 2**26
_WIDEST_EXACT = 1024


class CosineMap(NamedTuple):
    """Absolute cosines between sampled rows, which are sorted by class.

    Parameters
    ----------
    cosines : array of shape (m, m)
        The cosines.
    classes : array of shape (k,)
        The sorted labels.
    counts : array of shape (k,)
        How many of the m rows each class has.
    """

    cosines: np.ndarray
    classes: np.ndarray
    counts: np.ndarray


class Directions(NamedTuple):
    """A class's leading singular values and right vectors (as rows), and its squared norm."""

    values: np.ndarray
    vectors: np.ndarray
    energy: float


def check_input(X: Any, name: str) -> Array:
    return local(check_matrix(X, name=name, large=True))


def host_rows(X: Array, rows: np.ndarray | slice, name: str) -> np.ndarray:
    return check_matrix(to_host(take_rows(X, rows)), name=name).astype(np.float64, copy=False)


def cosine_map(Z: Array, y: Any = None, *, max_rows: int = 600) -> CosineMap:
    """The absolute cosines between a sample of rows, grouped by class: the paper's heat map.

    The sample is the same on every call. It keeps the classes' shares, and at least one row of
    each. A zero row has cosine 0 with every row.

    Parameters
    ----------
    Z : array-like of shape (n, d)
        Codes, or any rows.
    y : array-like of shape (n,), optional
        The labels. Without them, the rows are one class.
    max_rows : int, default=600
        The size of the sample.

    Returns
    -------
    CosineMap
        The cosines, for ``plots.heatmap``.
    """
    check_integer("max_rows", max_rows)
    Z = check_input(Z, "Z")
    classes, members = split_classes(y, Z.shape[0])
    order = max(min(max_rows, Z.shape[0]), len(classes))
    check_memory(8 * order**2, "the cosine map", "lower max_rows, or use fewer classes")
    unit, counts = _unit_sample(Z, members, max_rows)
    return CosineMap(np.minimum(abs(unit @ unit.T), 1), classes, counts)


def cross_class_cosine(Z: Array, y: Any, *, max_rows: int | None = 4000) -> float:
    """The mean absolute cosine over pairs of rows from different classes.


    Parameters
    ----------
    Z : array-like of shape (n, d)
        Codes, or any rows.
    y : array-like of shape (n,)
        The labels, of at least two classes.
    max_rows : int or None, default=4000
        Past so many rows, the mean is estimated on a sample like that of ``cosine_map``. None
        takes every pair.

    Returns
    -------
    float
        From 0, for orthogonal classes, to 1.
    """
    check_integer("max_rows", max_rows, also=(None,))
    Z = check_input(Z, "Z")
    _, members = split_classes(y, Z.shape[0])
    if len(members) < 2:
        raise ValueError("a cross-class cosine needs at least two classes in y")
    unit, counts = _unit_sample(Z, members, max_rows)
    weights = np.repeat([len(rows) for rows in members] / counts, counts)
    total = pairs = 0.0
    for count, end in zip(counts[:-1], np.cumsum(counts)[:-1], strict=True):
        own, later = unit[end - count : end], unit[end:]
        for block in row_blocks(count, len(later)):
            total += weights[end - 1] * (abs(own[block] @ later.T) @ weights[end:]).sum()
        pairs += weights[end - 1] * count * weights[end:].sum()
    return float(total / pairs)


def _unit_sample(
    Z: Array, members: list[np.ndarray], max_rows: int | None
) -> tuple[np.ndarray, np.ndarray]:
    n, width = Z.shape
    share = 1 if max_rows is None else min(max_rows, _SAMPLE_ENTRIES // width, n) / n
    counts = np.array([max(1, round(share * len(rows))) for rows in members])
    check_memory(8 * counts.sum() * width, "the rows to compare", "pass fewer rows or classes")
    rng = np.random.default_rng(0)
    chosen = [
        np.sort(rng.choice(rows, count, replace=False))
        for rows, count in zip(members, counts, strict=True)
    ]
    unit = host_rows(Z, np.concatenate(chosen), "Z")
    norms = np.sqrt(squares(unit))[:, None]
    return np.divide(unit, norms, out=unit, where=norms > 0), counts


def class_spectra(Z: Array, y: Any = None) -> dict[Any, np.ndarray]:
    """The singular values of each class's rows.

    Parameters
    ----------
    Z : array-like of shape (n, d)
        Codes, or any rows.
    y : array-like of shape (n,), optional
        The labels. Without them, the rows are one class.

    Returns
    -------
    dict
        From each label to its singular values, largest first. Without y the key is 0.
    """
    Z = check_input(Z, "Z")
    classes, members = split_classes(y, Z.shape[0])
    return {
        label: np.linalg.svdvals(host_rows(Z, rows, "Z"))
        for label, rows in zip(classes.tolist(), members, strict=True)
    }


def residuals(
    Z: Array, Z_hat: Array, y: Any = None, *, ranks: int | Sequence[int] | None = None
) -> np.ndarray:
    """Each code's distance from the subspace of its class's codes after the closed loop.

    Parameters
    ----------
    Z : array-like of shape (n, d)
        The codes.
    Z_hat : array-like of shape (n, d)
        The codes, decoded and encoded again.
    y : array-like of shape (n,), optional
        The labels. Without them, the rows are one class.
    ranks : int or sequence of ints, optional
        How many leading singular directions of ``Z_hat`` span each subspace: one number, or
        one for each sorted class. By default as many as hold 95% of the class's energy in
        Z. The whole span would not do, since any noise makes it the whole space.

    Returns
    -------
    array of shape (n,)
        The distances.
    """
    Z, Z_hat = check_input(Z, "Z"), check_input(Z_hat, "Z_hat")
    if Z.shape != Z_hat.shape:
        raise ValueError(f"Z has shape {Z.shape} and Z_hat has {Z_hat.shape}: they must agree")
    _, members = split_classes(y, Z.shape[0])
    if ranks is None:
        ranks = [energy_rank(values) for values in class_spectra(Z, y).values()]
    elif np.shape(ranks) not in ((), (len(members),)):
        raise ValueError(f"ranks must be one number, or one for each of {len(members)} classes")

    distances = np.empty(Z.shape[0])
    for rows, rank in zip(members, np.broadcast_to(ranks, len(members)), strict=True):
        check_integer("each of ranks", rank, 0)
        _, values, vectors = np.linalg.svd(host_rows(Z_hat, rows, "Z_hat"), full_matrices=False)
        basis = vectors[values > 1e-12 * values[0]][:rank]
        codes = host_rows(Z, rows, "Z")
        distances[rows] = np.linalg.norm(codes - codes @ basis.T @ basis, axis=1)
    return distances


def leading_directions(X: Array, rows: np.ndarray, count: int) -> Directions:
    """The top of the SVD of `X[rows]`, read in blocks. Wide data takes subspace iteration."""
    width = X.shape[1]

    def blocks() -> Iterator[np.ndarray]:
        return (host_rows(X, rows[block], "X") for block in row_blocks(len(rows), width))

    basis = None
    if width > _WIDEST_EXACT:
        basis = np.random.default_rng(0).standard_normal((width, min(count + 10, len(rows))))
        for _ in range(2):
            basis = np.linalg.qr(sum(block.T @ (block @ basis) for block in blocks()))[0]
    gram: Any = 0
    energy = 0.0
    for block in blocks():
        reduced = block if basis is None else block @ basis
        gram += reduced.T @ reduced
        energy += float(np.vdot(block, block))
    variances, vectors = leading_eigenpairs(gram, min(count, len(rows)))
    values = np.sqrt(np.maximum(variances, 0))
    return Directions(values, vectors if basis is None else vectors @ basis.T, energy)
