"""The rates in plain array code, for NumPy, CuPy and PyTorch alike.

It works from eigenvalues, in float64 unless told otherwise, so that it shares no arithmetic with
the Cholesky kernels that it checks.
"""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from ctrlfast._arrays import Array, Library
from ctrlfast._rates.terms import Family, Request, Result, Wanted

# Past this condition number, float64 no longer holds the gradient to 1e-3.
_MOST_ILL_CONDITIONED = 1e12


def _transposed(A: Array) -> Array:
    return A.swapaxes(-1, -2)


def _zeros(library: Library, shape: tuple[int, ...], like: Array, dtype: Any) -> Array:
    zeros = library.empty(shape, like, dtype)
    zeros[...] = 0
    return zeros


def _working(library: Library, x: Array, precision: str = "auto") -> Array:
    return library.cast(x, library.xp.float32 if precision == "float32" else library.xp.float64)


def _eigenpairs(xp: Any, A: Array) -> tuple[Array, Array]:
    """Eigenpairs of each matrix. One that is not finite gets NaN eigenvalues."""
    finite = xp.isfinite(A).all(-1).all(-1)
    eigenvalues, vectors = xp.linalg.eigh(xp.where(finite[..., None, None], A, 0.0))
    return xp.where(finite[..., None], eigenvalues, math.nan), vectors


def _compose(eigenvalues: Array, vectors: Array) -> Array:
    return (vectors * eigenvalues[..., None, :]) @ _transposed(vectors)


def _half_logdet(xp: Any, scaled_gram: Array) -> tuple[Array, Array]:
    """½ logdet(I + αG), and (I + αG)⁻¹."""
    eigenvalues, vectors = _eigenpairs(xp, scaled_gram)
    trusted = eigenvalues[..., -1:] <= _MOST_ILL_CONDITIONED * (1 + eigenvalues[..., :1])
    eigenvalues = xp.where(trusted, eigenvalues, math.nan)
    return xp.log1p(eigenvalues).sum(-1) / 2, _compose(1 / (1 + eigenvalues), vectors)


def _term(xp: Any, Z: Array, scale: Array | float) -> tuple[Array, Array]:
    """The value and the gradient of one term over all rows of Z, where α = scale/n."""
    n, d = Z.shape[-2:]
    alpha = scale / n
    if n < d:
        value, inverse = _half_logdet(xp, alpha * Z @ _transposed(Z))
        return value, alpha * inverse @ Z
    value, inverse = _half_logdet(xp, alpha * _transposed(Z) @ Z)
    return value, alpha * Z @ inverse


def _soft_term(xp: Any, Z: Array, weights: Array, scale: Array | float) -> tuple[Array, ...]:
    """The value of one term over weighted rows, and its gradients for Z and for the weights."""
    mass = weights.sum(-1)[..., None]
    divisor = xp.where(mass > 0, mass, math.inf)
    shares = weights / divisor
    value, inverse = _half_logdet(xp, scale * _transposed(Z) @ (shares[..., None] * Z))
    solved = scale * Z @ inverse
    forms = (solved * Z).sum(-1)
    centred = forms - (shares * forms).sum(-1)[..., None]
    return value, shares[..., None] * solved, centred / (2 * divisor)


def check_classes(library: Library, y: Array, membership: Array, k: int, like: Array) -> Any:
    """Which entries have bad labels or weights. On the host, any at all is an error."""
    if y is not None:
        bad = ((y < 0) | (y >= k)).any(-1)
        problem = f"y holds a label outside 0…{k - 1}; check the labels and n_classes"
    elif membership is not None:
        bad = ~((membership >= 0) & library.xp.isfinite(membership)).all(-1).all(-1)
        problem = "membership holds a weight that is negative or not finite"
    else:
        return False
    if library.stream(like) is None and bad.any():
        raise ValueError(problem)
    return bad


def _row_sets(request: Request) -> Iterator[tuple[Family, list[tuple[int, Any]], float]]:
    """For each term with hard classes: its family, its rows by source, and its weight."""
    terms, everything = request.terms, slice(None)
    sources: list[Any] = [(request.rows1, request.labels1), (request.rows2, request.labels2)]
    for s, family in enumerate(terms[:2]):
        if family.alpha_scale:
            yield family, [(s, everything)], family.constant
    for family, members in zip(terms[2:], [(0,), (1,), (0, 1)], strict=True):
        for j in range(request.n_classes if family.alpha_scale else 0):
            picks: list[Any] = [everything if y is None else y == j for _, y in sources]
            sizes = [
                0 if Z is None else Z.shape[-2] if y is None else int(pick.sum())
                for (Z, y), pick in zip(sources, picks, strict=True)
            ]
            size, source = sum(sizes[s] for s in members), sources[members[0]][0]
            weight = family.constant + family.per_source * size / source.shape[-2]
            weight += family.per_pair * size / max(sum(sizes), 1)
            yield family, [(s, picks[s]) for s in members if sizes[s]], weight


def _accumulate(library: Library, request: Request, out: Result) -> None:
    """Add every term to `out`, for entries that share their labels."""
    xp, gradients = library.xp, (out.gradient1, out.gradient2)
    rows: tuple[Array, Array] = request.rows1, request.rows2
    n, d = request.rows1.shape[-2:]
    soft, values, by_weight = request.membership, out.values, out.gradient_membership
    assert values is not None
    for t, (family, parts, weight) in enumerate(_row_sets(request)):
        if not parts:
            continue
        scale = family.alpha_scale * d / request.eps_sq
        factor = xp.ones_like(out.total)
        if request.term_weights is not None:
            factor = request.term_weights[..., t]
        j = t - (values.shape[-1] - request.n_classes)
        if soft is not None and by_weight is not None and j >= 0:
            value, gradient, forms = _soft_term(xp, request.rows1, soft[..., j], scale)
            weight = family.constant + family.per_source * soft[..., j].sum(-1) / n
            by_weight[..., j] = (factor * weight)[..., None] * forms
            by_weight[..., j] += (factor * family.per_source / n * value)[..., None]
        else:
            stacked = xp.concatenate([rows[s][..., pick, :] for s, pick in parts], axis=-2)
            value, gradient = _term(xp, stacked, scale)
        values[..., t] = value
        out.total[...] += factor * weight * value
        gradient = (factor * weight)[..., None, None] * gradient
        for s, pick in parts:
            target: Array = gradients[s]
            selected = target[..., pick, :]
            size = selected.shape[-2]
            target[..., pick, :] = selected + gradient[..., :size, :]
            gradient = gradient[..., size:, :]


def _by_labelling(library: Library, request: Request, out: Result) -> Iterator[tuple]:
    """The call whole if its entries share their labels, otherwise entry by entry."""
    labels = request.labels1, request.labels2
    if all(y is None or y.ndim == 1 for y in labels):
        yield request, out
        return
    batch = tuple(request.rows1.shape[:-2])
    arrays = {"rows1": request.rows1, "rows2": request.rows2, "term_weights": request.term_weights}
    for name, y in zip(("labels1", "labels2"), labels, strict=True):
        arrays[name] = None if y is None else library.xp.broadcast_to(y, (*batch, y.shape[-1]))
    for entry in itertools.product(*map(range, batch)):
        at = (*entry, ...)
        part: Any = {name: None if x is None else x[at] for name, x in arrays.items()}
        outputs: Any = [None if x is None else x[at] for x in out]
        yield request._replace(**part), Result(*outputs)


def _finish(library: Library, x: Array, failed: Array, dtype: Any) -> Array:
    """`x` in `dtype`, with NaN throughout each entry that failed."""
    failed = failed.reshape(tuple(failed.shape) + (1,) * (x.ndim - failed.ndim))
    return library.cast(library.xp.where(failed, math.nan, x), dtype)


def _usable(library: Library, eps_sq: Array | float, precision: str) -> Array | float:
    if isinstance(eps_sq, float):
        return eps_sq
    eps_sq = _working(library, eps_sq, precision).reshape(())
    return library.xp.where((eps_sq > 0) & (eps_sq < math.inf), eps_sq, math.nan)


@np.errstate(all="ignore")
def rates(library: Library, request: Request, wanted: Wanted) -> Result:
    Z, k, precision = request.rows1, request.n_classes, request.precision
    failed = check_classes(library, request.labels1, request.membership, k, Z)
    failed = failed | check_classes(library, request.labels2, None, k, Z)
    inputs = Z, request.rows2, request.membership
    Z1, Z2, soft = (None if x is None else _working(library, x, precision) for x in inputs)
    request = request._replace(
        rows1=Z1, rows2=Z2, membership=soft, eps_sq=_usable(library, request.eps_sq, precision)
    )
    batch, dtype = tuple(Z.shape[:-2]), request.rows1.dtype
    out = Result(
        _zeros(library, batch, Z, dtype),
        _zeros(library, (*batch, request.terms.size(k)), Z, dtype),
        *(None if x is None else _zeros(library, x.shape, Z, dtype) for x in inputs),
    )
    for part, outputs in _by_labelling(library, request, out):
        _accumulate(library, part, outputs)
    failed = library.xp.isnan(out.total) | failed
    results: Any = [
        _finish(library, x, failed, library.result_dtype(Z)) if keep and x is not None else None
        for x, keep in zip(out, (True, *wanted), strict=True)
    ]
    return Result(*results)


@np.errstate(all="ignore")
def factors(
    library: Library, A: Array, eps_sq: Array | float | None, precision: str, with_gradient: bool
) -> tuple[Array, Array | None]:
    xp, dtype = library.xp, library.result_dtype(A)
    A = _working(library, A, precision)
    A = xp.tril(A) + _transposed(xp.tril(A, -1))
    if eps_sq is None:
        # A unit diagonal keeps small eigenvalues accurate when the features differ in scale.
        root = xp.sqrt(A.diagonal(0, -2, -1))
        scales = root[..., :, None] * root[..., None, :]
        eigenvalues, vectors = _eigenpairs(xp, A / scales)
        value = xp.log(eigenvalues).sum(-1) + 2 * xp.log(root).sum(-1)
        gradient = _compose(1 / eigenvalues, vectors) / scales
    else:
        alpha = A.shape[-1] / _usable(library, eps_sq, precision)
        eigenvalues, vectors = _eigenpairs(xp, alpha * A)
        value = xp.log1p(eigenvalues).sum(-1) / 2
        gradient = _compose(alpha / (2 + 2 * eigenvalues), vectors)
    failed = ~xp.isfinite(value)
    value = _finish(library, value, failed, dtype)
    return value, _finish(library, gradient, failed, dtype) if with_gradient else None


def _class_weights(library: Library, Z: Array, y: Array, membership: Array, j: int) -> Array:
    ones = library.xp.ones_like(Z[..., 0])
    if membership is not None:
        return _working(library, membership[..., j])
    return ones * float(j == 0) if y is None else ones * (y == j)


@np.errstate(all="ignore")
def grams(
    library: Library, Z: Array, y: Array | None, membership: Array | None, k: int
) -> tuple[Array, Array]:
    bad = check_classes(library, y, membership, k, Z)
    xp, Z = library.xp, _working(library, Z)
    sums, masses = [], []
    for j in range(k):
        weights = _class_weights(library, Z, y, membership, j)
        sums.append(_transposed(Z) @ (weights[..., None] * Z))
        masses.append(weights.sum(-1))
    failed = xp.isnan(masses[0]) | bad
    return _finish(library, xp.stack(sums, -3), failed, Z.dtype), xp.stack(masses, -1)


@np.errstate(all="ignore")
def products(
    library: Library, Z: Array, y: Array | None, membership: Array | None, operators: Array
) -> tuple[Array, Array | None]:
    xp, dtype, k = library.xp, library.result_dtype(Z), operators.shape[-3]
    bad = check_classes(library, y, membership, k, Z)
    Z = _working(library, Z)
    gradient, forms = xp.zeros_like(Z), []
    for j in range(k):
        product = Z @ operators[..., j, :, :]
        gradient += _class_weights(library, Z, y, membership, j)[..., None] * product
        if membership is not None:
            forms.append((product * Z).sum(-1) / 2)
    failed = xp.isnan(gradient).any(-1).any(-1) | bad
    by_weight = _finish(library, xp.stack(forms, -1), failed, dtype) if forms else None
    return _finish(library, gradient, failed, dtype), by_weight
