"""The rates in plain array code, for NumPy, CuPy and PyTorch alike.

It works from eigenvalues, in float64 unless told otherwise, so that it shares no arithmetic with
the Cholesky kernels that it checks.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from operator import itemgetter
from typing import Any

import numpy as np

from ctrlfast._arrays import Array, Library
from ctrlfast._rates import terms
from ctrlfast._rates.rows import UnitRows, kept, normalized, prepared, projected
from ctrlfast._rates.terms import BY_ROW, KINDS, ROWS, Family, Request, Result, Source, Wanted

# Past this condition number, float64 no longer holds the gradient to 1e-3.
_MOST_ILL_CONDITIONED = 1e12


def _transposed(A: Array) -> Array:
    return A.swapaxes(-1, -2)


def _zeros(library: Library, shape: tuple[int, ...], like: Array) -> Array:
    zeros = library.empty(shape, like, like.dtype)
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
    """The value and the gradient of one term over all rows of Z, where α = scale·d/n."""
    n, d = Z.shape[-2:]
    alpha = scale * d / n
    if n < d:
        value, inverse = _half_logdet(xp, alpha * Z @ _transposed(Z))
        return value, alpha * inverse @ Z
    value, inverse = _half_logdet(xp, alpha * _transposed(Z) @ Z)
    return value, alpha * Z @ inverse


def _term_along(xp: Any, pairs: Array, scale: Array | float) -> tuple[Array, Array]:
    """For rows [Z, V]: a term's derivative along V, and [its gradient, that one's derivative]."""
    n, d = pairs.shape[-2], pairs.shape[-1] // 2
    alpha, upright = scale * d / n, _transposed if n < d else lambda x: x
    Z, V = upright(pairs[..., :d]), upright(pairs[..., d:])
    inverse = _half_logdet(xp, alpha * _transposed(Z) @ Z)[1]
    gradient, mixed = alpha * Z @ inverse, _transposed(V) @ Z
    product = alpha * (V - gradient @ (mixed + _transposed(mixed))) @ inverse
    slope = (gradient * V).sum(-1).sum(-1)
    return slope, xp.concatenate([upright(gradient), upright(product)], axis=-1)


def _soft_term(xp: Any, Z: Array, weights: Array, scale: Array | float) -> tuple[Array, ...]:
    """The value of one term over weighted rows, and its gradients for Z and for the weights."""
    mass, scale = weights.sum(-1)[..., None], scale * Z.shape[-1]
    divisor = xp.where(mass > 0, mass, math.inf)
    shares = weights / divisor
    value, inverse = _half_logdet(xp, scale * _transposed(Z) @ (shares[..., None] * Z))
    solved = scale * Z @ inverse
    forms = (solved * Z).sum(-1)
    centred = forms - (shares * forms).sum(-1)[..., None]
    return value, shares[..., None] * solved, centred / (2 * divisor)


def check_source(library: Library, source: Source, k: int) -> Any:
    """Which entries have a bad mask, label or weight. On the host, any at all is an error."""
    (Z, y, membership, mask, _), by_row, bad = source, {}, False
    if mask is not None:
        by_row["the mask holds a number other than 0 and 1"] = (mask != 0) & (mask != 1)
    if y is not None:
        problem = f"y holds a label outside 0…{k - 1}; check the labels and n_classes"
        by_row[problem] = (y < 0) | (y >= k)
    if membership is not None:
        problem = "membership holds a weight that is negative or not finite"
        by_row[problem] = ~((membership >= 0) & library.xp.isfinite(membership)).all(-1)
    for problem, rows in by_row.items():
        rows = rows if mask is None else rows & (mask != 0)
        if library.stream(Z) is not None:
            bad = rows.any(-1) | bad
        elif rows.any():
            raise ValueError(problem)
    return bad


def _pick(source: Source, j: int | None = None) -> tuple[Any, int]:
    """The index of a source's rows in class j, or in any class, and their number."""
    Z, y, _, mask, _ = source
    index = None if y is None or j is None else y == j
    if mask is not None:
        index = mask != 0 if index is None else index & (mask != 0)
    return (slice(None), Z.shape[-2]) if index is None else (index, int(index.sum()))


def _row_sets(request: Request) -> Iterator[tuple[Family, list[tuple[int, Any]], float]]:
    """For each term with hard classes: its family, its rows by source, and its weight."""
    sources = request.sources()
    counts = [max(_pick(source)[1], 1) for source in sources]
    for family, (per_class, members) in zip(request.terms, KINDS, strict=True):
        classes: Any = range(request.n_classes) if per_class else [None]
        for j in classes if family.alpha_scale else []:
            picks, sizes = zip(*(_pick(source, j) for source in sources), strict=True)
            size = sum(sizes[s] for s in members)
            weight = family.weight(size, counts[members[0]], max(sum(sizes), 1))
            yield family, [(s, picks[s]) for s in members if sizes[s]], weight


def _accumulate(xp: Any, request: Request, out: Result, term: Callable[..., Any]) -> None:
    """Add every term to `out`, for entries that share their labels and masks."""
    rows: tuple[Array, Array] = request.rows1, request.rows2
    gradients, n = (out.gradient1, out.gradient2), _pick(request.sources()[0])[1]
    soft, values, by_weight = request.membership, out.values, out.gradient_membership
    assert values is not None
    for t, (family, parts, weight) in enumerate(_row_sets(request)):
        if not parts:
            continue
        scale = family.alpha_scale / request.eps_sq
        factor = xp.ones_like(out.total)
        if request.term_weights is not None:
            factor = request.term_weights[..., t]
        j = t - (values.shape[-1] - request.n_classes)
        if soft is not None and by_weight is not None and j >= 0:
            value, gradient, forms = _soft_term(xp, request.rows1, soft[..., j], scale)
            weight = family.constant + family.per_source * soft[..., j].sum(-1) / n
            by_weight[..., j] = (factor * weight)[..., None] * forms
            by_weight[..., j] += (factor * family.per_source / n * value)[..., None]
            gradient = gradient[..., parts[0][1], :]
        else:
            stacked = xp.concatenate([rows[s][..., pick, :] for s, pick in parts], axis=-2)
            value, gradient = term(xp, stacked, scale)
        values[..., t] = value
        out.total[...] += factor * weight * value
        gradient = (factor * weight)[..., None, None] * gradient
        for s, pick in parts:
            target: Array = gradients[s]
            selected = target[..., pick, :]
            size = selected.shape[-2]
            target[..., pick, :] = selected + gradient[..., :size, :]
            gradient = gradient[..., size:, :]


def _by_labelling(xp: Any, request: Request, out: Result) -> Iterator[tuple[Request, Result]]:
    """The call whole if its entries share their labels and masks, otherwise entry by entry."""
    if all(x.ndim == 1 for name, x in request.arrays().items() if name in BY_ROW):
        yield request, out
        return
    batch = tuple(request.rows1.shape[:-2])
    request = request.changed(BY_ROW, lambda x: xp.broadcast_to(x, (*batch, x.shape[-1])))
    for entry in itertools.product(*map(range, batch)):
        pick = itemgetter((*entry, ...))
        outputs: Any = [None if x is None else pick(x) for x in out]
        yield request.changed(terms.ARRAYS[:-1], pick), Result(*outputs)


def _finish(library: Library, x: Array, failed: Array, dtype: Any, mask: Array = None) -> Array:
    """`x` in `dtype`, with NaN throughout each entry that failed, but for its masked rows."""
    failed = failed.reshape(tuple(failed.shape) + (1,) * (x.ndim - failed.ndim))
    return library.cast(kept(library.xp, library.xp.where(failed, math.nan, x), mask), dtype)


def _usable(library: Library, eps_sq: Array | float, precision: str) -> Array | float:
    if isinstance(eps_sq, float):
        return eps_sq
    eps_sq = _working(library, eps_sq, precision).reshape(())
    return library.xp.where((eps_sq > 0) & (eps_sq < math.inf), eps_sq, math.nan)


def _prepare(library: Library, request: Request) -> tuple[Request, list[UnitRows]]:
    """`rows.prepared`, in the working precision."""
    request = request.changed(
        terms.DIFFERENTIABLE, lambda x: _working(library, x, request.precision)
    )
    eps_sq = _usable(library, request.eps_sq, request.precision)
    return prepared(library.xp, request._replace(eps_sq=eps_sq))


def _sum_terms(library: Library, request: Request, term: Callable[..., Any]) -> Result:
    """Every output of a prepared request. The total is NaN for an entry that failed."""
    Z, k, bad = request.rows1, request.n_classes, False
    for source in request.sources():
        bad = check_source(library, source, k) | bad
    shapes = request.result_shapes(Wanted(True, True, True, True))
    out: Result = Result._make(None if x is None else _zeros(library, x, Z) for x in shapes)
    for part, outputs in _by_labelling(library.xp, request, out):
        _accumulate(library.xp, part, outputs, term)
    out.total[...] = _finish(library, out.total, library.xp.isnan(out.total) | bad, Z.dtype)
    return out


def _results(library: Library, request: Request, wanted: Wanted, outputs: list[Any]) -> Result:
    failed, dtype = library.xp.isnan(outputs[0]), library.result_dtype(request.rows1)
    masks = None, None, request.mask1, request.mask2, request.mask1
    return Result._make(
        None if shape is None else _finish(library, x, failed, dtype, mask)
        for x, shape, mask in zip(outputs, request.result_shapes(wanted), masks, strict=True)
    )


@np.errstate(all="ignore")
def rates(library: Library, request: Request, wanted: Wanted) -> Result:
    if request.terms == terms.MATRICES:
        return _matrices(library, request, wanted)
    working, units = _prepare(library, request)
    out = _sum_terms(library, working, _term)
    return _results(library, request, wanted, [*out[:2], *projected(units, out[2:])])


@np.errstate(all="ignore")
def hessian_products(library: Library, request: Request, wanted: Wanted) -> Result:
    xp, d = library.xp, request.rows1.shape[-1]
    working, units = _prepare(library, request._replace(direction1=None, direction2=None))
    sources, directions = working.sources(), (request.direction1, request.direction2)
    raw = [
        xp.zeros_like(x.rows) if V is None else kept(xp, library.cast(V, x.rows.dtype), x.mask)
        for x, V in zip(sources, directions, strict=False)
    ]
    moves = projected(units, raw)
    pairs: Any = {
        name: xp.concatenate([x.rows, W], axis=-1)
        for name, x, W in zip(ROWS, sources, moves, strict=False)
    }
    out = _sum_terms(library, working._replace(**pairs), _term_along)
    both: Any = out[2:]
    products = projected(units, [None if x is None else x[..., d:] for x in both])
    for s, (unit, V, W) in enumerate(zip(units, raw, moves, strict=False)):
        # The projection itself changes along V.
        g = both[s][..., :d]
        change = (W * g).sum(-1)[..., None] * unit.radial + unit.along(g) * W
        products[s] = products[s] - (change + unit.along(V) * unit.project(g)) / unit.norms
    return _results(library, request, wanted, [*out[:2], *products])


def _matrices(library: Library, request: Request, wanted: Wanted) -> Result:
    A, eps_sq, precision = request.rows1, request.eps_sq, request.precision
    xp, A = library.xp, _working(library, A, precision)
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
    value = xp.where(xp.isfinite(value), value, math.nan)
    return _results(library, request, wanted, [value, None, gradient, None, None])


def _class_weights(library: Library, Z: Array, source: Source, j: int) -> Array:
    """Each row's weight in class j, with shape (..., n, 1)."""
    ones, (_, y, soft, mask, _) = library.xp.ones_like(Z[..., 0]), source
    weights = ones * (float(j == 0) if y is None else y == j) if soft is None else soft[..., j]
    return kept(library.xp, _working(library, weights)[..., None], mask)


@np.errstate(all="ignore")
def grams(library: Library, source: Source, k: int) -> tuple[Array, Array]:
    xp, bad = library.xp, check_source(library, source, k)
    Z = kept(xp, _working(library, source.rows), source.mask)
    Z = normalized(xp, Z).rows if source.normalize else Z
    sums, masses = [], []
    for j in range(k):
        weights = _class_weights(library, Z, source, j)
        sums.append(_transposed(Z) @ (weights * Z))
        masses.append(weights[..., 0].sum(-1))
    failed = xp.isnan(masses[0]) | bad
    return _finish(library, xp.stack(sums, -3), failed, Z.dtype), xp.stack(masses, -1)


@np.errstate(all="ignore")
def products(library: Library, source: Source, operators: Array) -> tuple[Array, Array | None]:
    xp, dtype, k = library.xp, library.result_dtype(source.rows), operators.shape[-3]
    bad, mask = check_source(library, source, k), source.mask
    Z = kept(xp, _working(library, source.rows), mask)
    unit = normalized(xp, Z) if source.normalize else None
    Z = Z if unit is None else unit.rows
    gradient, forms = xp.zeros_like(Z), []
    for j in range(k):
        product = Z @ operators[..., j, :, :]
        gradient += _class_weights(library, Z, source, j) * product
        if source.membership is not None:
            forms.append((product * Z).sum(-1) / 2)
    gradient = gradient if unit is None else unit.project(gradient)
    failed = xp.isnan(gradient).any(-1).any(-1) | bad
    by_weight = _finish(library, xp.stack(forms, -1), failed, dtype, mask) if forms else None
    return _finish(library, gradient, failed, dtype, mask), by_weight
