"""Higher derivatives of the rates, in plain operations that PyTorch or JAX can differentiate again.

The kernels give values, gradients and, for hard labels, products with the Hessian. The rest is
here: second derivatives with a membership, and all of third order and above. A gradient's
derivative is symmetric, so one function serves forward and reverse mode.

Forming A = I + WᵀW would round the identity away on collapsed rows. A QR factorisation of [W; I]
gives a constant X ≈ A^(-1/2) without it, and what is differentiated is

    logdet A = logdet(XᵀX + (WX)ᵀ(WX)) - 2 logdet X,

which holds for any X, and whose matrix is close to the identity. No shape depends on the data.
"""

import math
from collections.abc import Callable, Collection, Mapping
from types import ModuleType
from typing import Any, NamedTuple, TypeAlias

from ctrlfast._rates.rows import count_kept, kept, prepared
from ctrlfast._rates.terms import BY_ROW, DIRECTIONS, ROWS, Family, Request, Source

# PyTorch's or JAX's, which have no type in common.
Array: TypeAlias = Any
Arrays = dict[str, Array]

# Soft classes are taken a few at a time, so that their weighted rows hold about this many numbers.
_BLOCK_ENTRIES = 2**21
# Each tier of hard classes has this many times the classes of the last, with as many fewer rows.
_TIER_RATIO = 4
# Below this mass a soft class counts as empty: its curvature, of order 1/mass, would overflow.
_LEAST_MASS = 1e-30


class Operations(NamedTuple):
    """A framework's namespace, and what PyTorch and JAX spell differently."""

    xp: ModuleType
    promote: Callable[[Array], Array]  # to the most precise float type at hand
    constant: Callable[[Array], Array]  # with no derivative
    arange: Callable[[Any, Array], Array]  # (stop, an array on the device)
    take: Callable[[Array, Array, int], Array]  # np.take_along_axis
    class_sizes: Callable[[Array, int], Array]  # labels 0…k (..., n) to sizes (..., k) of 0…k-1
    triangle: Callable[[Array], Array]  # the R of a thin QR factorisation
    solve: Callable[[Array, Array], Array]  # (R, B) to R⁻¹B, for an upper triangle R
    cholesky: Callable[[Array], Array]  # lower, and never raising
    vjp: Callable[..., Any]
    sum_over: Callable[[Callable[[Any], Arrays], Any], Arrays]  # (f, n) to f(0) + … + f(n - 1)


def matrix_curvature(gradient: Array, direction: Array, of_moment: bool) -> Array:
    """The derivative of the `gradient` (..., m, m) of `logdet`, or of `rate_from_moment`.

    Like the gradient, it treats the matrix as symmetric.
    """
    return gradient @ (direction + direction.mT) @ gradient * (-1.0 if of_moment else -0.5)


def curvature(
    ops: Operations, request: Request, directions: Mapping[str, Array], wanted: Collection[str]
) -> Arrays:
    """The derivative along `directions` of the total's gradient for each input in `wanted`.

    Inputs are named by their fields. Directions and results are shaped like their inputs, and
    results are in the most precise type. Only soft class rates have term_weights, whose gradient is
    their values. If the request has a direction of its own, its total's derivative along that takes
    the place of the total.
    """
    arrays = {name: ops.promote(x) for name, x in request.arrays().items() if name not in BY_ROW}
    along = {name: ops.promote(x) for name, x in directions.items()}
    own = {rows: name for rows, name in zip(ROWS, DIRECTIONS, strict=True) if name in arrays}

    def gradient(function: Callable[[Arrays], Array], point: Arrays, names: Any) -> Arrays:
        value, pull = ops.vjp(lambda x: function(point | x), {name: point[name] for name in names})
        return pull(ops.xp.ones_like(value))[0]

    def of(part: Callable[[Request], Array]) -> Arrays:
        def total(point: Arrays) -> Array:
            return part(prepared(ops.xp, request._replace(**point), ops.constant)[0]).sum()

        def slope(point: Arrays) -> Array:
            masks = {"rows1": request.mask1, "rows2": request.mask2}
            found = gradient(total, point, own).items()
            return sum((g * kept(ops.xp, point[own[name]], masks[name])).sum() for name, g in found)

        return ops.vjp(
            lambda x: gradient(slope if own else total, arrays | x, along),
            {name: arrays[name] for name in wanted},
        )[1](along)[0]

    if request.membership is None:
        return of(lambda request: _hard_terms(ops, request))
    n, d = request.rows1.shape[-2:]
    k, entries = request.membership.shape[-1], math.prod(request.rows1.shape[:-2]) * (n + d) * d
    # A symbolic size cannot be compared.
    size = min(max(_BLOCK_ENTRIES // max(entries, 1), 1), k) if type(entries) is int else 1
    found = ops.sum_over(
        lambda block: of(lambda request: _soft_terms(ops, request, block * size, size)),
        (k + size - 1) // size,
    )
    if not request.terms.pooled1.alpha_scale:
        return found
    pooled = of(lambda request: _hard_terms(ops, request))
    return {name: x + pooled[name] for name, x in found.items()}


def _half_logdet(ops: Operations, W: Array, weights: Array | None = None) -> Array:
    """½ logdet(I + Wᵀ diag(weights) W), for W (..., n, d) and weights (..., n, 1)."""
    xp, axis = ops.xp, ops.arange(W.shape[-1], W)
    fixed = ops.constant(W) if weights is None else ops.constant(W) * ops.constant(weights) ** 0.5
    identity = ops.promote(axis[:, None] == axis)
    identity = xp.broadcast_to(identity, (*fixed.shape[:-2], *identity.shape))
    X = ops.solve(ops.triangle(xp.concatenate([fixed, identity], axis=-2)), identity)
    Y = W @ X
    lower = ops.cholesky(X.mT @ X + Y.mT @ (Y if weights is None else weights * Y))
    return xp.log(lower.diagonal(0, -2, -1) / abs(X.diagonal(0, -2, -1))).sum(-1)


def _is_wide(W: Array) -> bool:
    n, d = W.shape[-2:]
    return type(n) is type(d) is int and n < d


def _padded_rates(ops: Operations, W: Array, sizes: Array) -> Array:
    """½ logdet(I + WᵀW) for W (..., c, m, d), whose rows past `sizes` (..., c) are zero.

    Each is taken on its smaller side. On the other, large rows would cancel their own curvature.
    """
    m, d = W.shape[-2:]
    if _is_wide(W):
        return _half_logdet(ops, W.mT)
    if type(m) is type(d) is int:
        upright = ops.xp.concatenate([W[..., :d, :].mT, W[..., d:, :]], axis=-2)
        W = ops.xp.where((sizes < d)[..., None, None], upright, W)
    return _half_logdet(ops, W)


def _class_terms(ops: Operations, W: Array, y: Array, sizes: Array, weights: Array) -> Array:
    """Σⱼ weightsⱼ ½ logdet(I + WⱼᵀWⱼ/nⱼ), for W (..., n, d), y (..., n) and the rest (..., k).

    A row labelled k is in no class. The r-th largest class has at most n/r rows. So classes go by
    rank into tiers, each padded to its first class's bound, and the work grows as n log k whatever
    the labels are.
    """
    xp, (*batch, n, d), k = ops.xp, W.shape, sizes.shape[-1]
    by_class, by_size = xp.argsort(y, axis=-1), xp.argsort(-sizes, axis=-1)
    starts = sizes.cumsum(-1) - sizes
    total, first, last = 0, 1, min(n, k) if type(n) is int else k
    while first <= last:
        tier = by_size[..., first - 1 : min(first * _TIER_RATIO - 1, last)]
        count, start, weight = (ops.take(x, tier, -1) for x in (sizes, starts, weights))
        place = ops.arange((n + first - 1) // first, W)
        shape = (*batch, tier.shape[-1], place.shape[0])
        present = place < count[..., None]
        at = xp.where(present, start[..., None] + place, 0).reshape((*batch, shape[-2] * shape[-1]))
        rows = ops.take(W, ops.take(by_class, at, -1)[..., None], -2).reshape((*shape, d))
        rows = rows * (present / ops.promote(count.clip(1))[..., None] ** 0.5)[..., None]
        total = total + (weight * _padded_rates(ops, rows, count)).sum(-1)
        first *= _TIER_RATIO
    return total


def _scaled(request: Request, family: Family, Z: Array) -> Array:
    """Z times √(αnₜ)."""
    return Z * (request.eps_sq**-0.5 * (family.alpha_scale * Z.shape[-1]) ** 0.5)


def classes_of(ops: Operations, source: Source, k: int) -> Array:
    """Each row's class (..., n), which is k for a masked row. A bad label has made a result NaN."""
    Z, y, _, mask, _ = source
    y = ops.xp.broadcast_to(ops.arange(1, Z), Z.shape[-2:-1]) if y is None else y.clip(0, k - 1)
    return y if mask is None else ops.xp.where(mask != 0, y, k)


def _count(ops: Operations, Z: Array, mask: Array) -> Any:
    """The rows that count, as a float that is at least 1, or an array (..., 1) of them."""
    return 1.0 * Z.shape[-2] if mask is None else ops.promote(count_kept(Z, mask))[..., None]


def _hard_terms(ops: Operations, request: Request) -> Array:
    """The total (...) of a prepared request, less the terms of soft classes."""
    xp, terms, k, sources = ops.xp, request.terms, request.n_classes, request.sources()
    rows, counts = [x.rows for x in sources], [_count(ops, x.rows, x.mask) for x in sources]
    total = 0
    for family, Z, n in zip((terms.pooled1, terms.pooled2), rows, counts, strict=False):
        if family.alpha_scale:
            W = _scaled(request, family, Z) / (n[..., None] if hasattr(n, "shape") else n) ** 0.5
            total = total + family.constant * _half_logdet(ops, W.mT if _is_wide(W) else W)
    if request.membership is not None:
        return total

    labels = [xp.broadcast_to(classes_of(ops, x, k), x.rows.shape[:-1]) for x in sources]
    sizes = [ops.class_sizes(y, k) for y in labels]
    pairs = ops.promote(sum(sizes)).clip(1)
    by_class = (terms.within1, slice(1)), (terms.within2, slice(1, 2)), (terms.joint, slice(2))
    for family, members in by_class:
        if not family.alpha_scale:
            continue
        Z, y = xp.concatenate(rows[members], axis=-2), xp.concatenate(labels[members], axis=-1)
        size = sum(sizes[members])
        weight = family.weight(ops.promote(size), counts[members][0], pairs)
        total = total + _class_terms(ops, _scaled(request, family, Z), y, size, weight)
    return total


def _soft_terms(ops: Operations, request: Request, first: Any, count: int) -> Array:
    """The total (...) over `count` soft classes, some of which may be past the last."""
    xp, Z, family, k = ops.xp, request.rows1, request.terms.within1, request.n_classes
    assert request.membership is not None
    classes = first + ops.arange(count, Z)
    columns = classes.clip(0, k - 1)
    membership = request.membership[..., columns].mT
    mass = membership.sum(-1)
    present = (ops.constant(mass) > _LEAST_MASS) & (classes < k)
    # Brought near 1 first, since a quotient's derivatives hold powers of its divisor.
    shares = membership * (present / xp.where(present, ops.constant(mass), 1))[..., None]
    shares = shares / (shares.sum(-1) + ~present)[..., None]
    weight = family.constant + family.per_source * mass / _count(ops, Z, request.mask1)
    if request.term_weights is not None:
        weight = weight * request.term_weights[..., columns]
    W = _scaled(request, family, Z)[..., None, :, :]
    return (weight * present * _half_logdet(ops, W, shares[..., None])).sum(-1)
