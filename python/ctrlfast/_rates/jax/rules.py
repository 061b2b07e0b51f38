"""A job's derivatives, of any order and in either mode.

The kernels give the gradient from the same factorisation as the value. A value's tangent is its
inner product with the input's, which JAX transposes for reverse mode. For hard labels, a gradient's
own tangent is the same primitive with a direction, which is its own transpose. The rest needs the
plain operations of `_rates/derivatives.py`.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.interpreters import ad

from ctrlfast._arrays.jax import JAX
from ctrlfast._rates import terms
from ctrlfast._rates.derivatives import Arrays, Operations, curvature, matrix_curvature
from ctrlfast._rates.jax.ffi import Job
from ctrlfast._rates.jax.primitive import bind
from ctrlfast._rates.rows import kept, with_constant_eps_sq
from ctrlfast._rates.terms import DIFFERENTIABLE, DIRECTIONS, ROWS, Request, Result, Wanted

# To save launches, a GPU takes as many soft classes at once as have this many gradient entries.
# A CPU takes one, whose gradient then stays in its cache.
_BLOCK_ENTRIES = {"gpu": 2**22}


def _count(y: Array, k: int) -> Array:
    """The size of each class (..., k), from labels (..., n). A label of k is not counted."""
    return jnp.vectorize(functools.partial(jnp.bincount, length=k), signature="(n)->(k)")(y)


def _sum_over(part: Callable[[Array | int], Arrays], parts: int) -> Arrays:
    """Under a checkpoint, so that a further derivative keeps no part's intermediates either."""
    if parts == 1:
        return part(0)
    part = jax.checkpoint(part)
    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(part, 0))
    return jax.lax.fori_loop(
        0, parts, lambda i, total: jax.tree.map(jnp.add, total, part(i)), zeros
    )


OPERATIONS = Operations(
    xp=jnp,
    promote=lambda x: x.astype(float),
    constant=jax.lax.stop_gradient,
    arange=lambda stop, _: jnp.arange(stop),
    take=functools.partial(jnp.take_along_axis, mode="clip"),
    class_sizes=_count,
    triangle=functools.partial(jnp.linalg.qr, mode="r"),
    solve=functools.partial(jax.lax.linalg.triangular_solve, left_side=True),
    cholesky=jnp.linalg.cholesky,
    vjp=jax.vjp,
    sum_over=_sum_over,
)


def with_tangents(primals: list[Array], tangents: list[Any], *, job: Job) -> tuple[list, list]:
    request, wanted = job.request(primals), job.wanted
    dtype = JAX.result_dtype(request.rows1)
    moved = {
        name: jnp.asarray(x, dtype)
        for name, x in zip(job.names, tangents, strict=True)
        if not isinstance(x, ad.Zero) and name not in terms.BY_ROW
    }

    def with_learnt_eps_sq(point: Arrays) -> Result:
        given, constant = request._replace(**point), jax.lax.stop_gradient
        fixed, restore = with_constant_eps_sq(JAX, given, constant(given.eps_sq), constant)
        result = bind(fixed, wanted)
        return Result(result.total, result.values, *restore(result[2:]))

    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        if "eps_sq" in moved and not request.has_direction():
            point = {name: getattr(request, name).astype(dtype) for name in moved}
            result, slopes = jax.jvp(with_learnt_eps_sq, [point], [moved])
        else:
            result, slopes = _first_order(request, wanted, moved)
            if moved and any(wanted[1:]):
                slopes = *slopes, *_second_order(request, wanted, result, moved)
    found, names = dict(zip(Result._fields, slopes, strict=False)), job.results(primals)
    outputs = [getattr(result, name) for name in names]
    return outputs, [
        ad.Zero(jax.typeof(x)) if found.get(name) is None else found[name].astype(dtype)
        for name, x in zip(names, outputs, strict=True)
    ]


def transposed(cotangents: list[Any], *operands: Any, job: Job) -> list[Array | None]:
    """A Hessian-vector product is linear in its directions, and the Hessian is symmetric."""
    request = job.request(operands)
    given = dict(zip(job.results(operands), cotangents, strict=True))
    along = [None if isinstance(x, ad.Zero) else x for x in map(given.get, Result._fields[2:4])]
    if all(x is None for x in along):
        return [None] * len(operands)
    wanted = Wanted(False, *(ad.is_undefined_primal(getattr(request, x)) for x in DIRECTIONS))
    result = bind(request._replace(direction1=along[0], direction2=along[1]), wanted)
    return list(map(dict(zip(DIRECTIONS, result[2:], strict=False)).get, job.names))


def _along(request: Request, result: Result, moved: Arrays, axes: tuple[int, ...]) -> Array:
    masks = request.mask1, request.mask2, request.mask1
    triples: Any = zip(DIFFERENTIABLE, result[2:], masks, strict=True)
    products = [(g * _kept_forward(moved[x], m)).sum(axes) for x, g, m in triples if x in moved]
    return functools.reduce(jnp.add, products)


def _kept_forward(x: Array, mask: Array | None) -> Array:
    """A tangent without what its masked rows hold, which may be NaN.

    Reverse mode is spared this pass over the gradient, whose masked rows are zero already. A solve
    with the identity is JAX's way to give a linear map another transpose, at every order.
    """
    if mask is None:
        return x
    return jax.lax.custom_linear_solve(
        lambda x: x, x, lambda _, x: kept(jnp, x, mask), lambda _, x: x
    )


def _with_gradients(request: Request, wanted: Wanted, moved: Arrays) -> Result:
    pairs = zip(DIFFERENTIABLE, wanted[1:], strict=True)
    return bind(request, Wanted(wanted.values, *(keep or name in moved for name, keep in pairs)))


def _first_order(request: Request, wanted: Wanted, moved: Arrays) -> tuple[Result, tuple[Any, Any]]:
    """The result, and the tangents of the total and of class rates. Other values are constants."""
    if not moved or request.has_direction():
        return bind(request, wanted), (None, None)
    if request.terms != terms.CLASS_RATES or not wanted.values:
        result = _with_gradients(request, wanted, moved)
        return result, (_along(request, result, moved, (-2, -1)), None)
    if request.membership is not None:
        result, slopes = bind(request, wanted), _soft_slopes(request, moved)
    else:
        # Each row is in one term, so the sum's gradient holds them all.
        result = _with_gradients(request, wanted, moved)
        sums = functools.partial(jax.ops.segment_sum, num_segments=request.n_classes)
        by_class = jnp.vectorize(sums, signature="(n),(n)->(k)")
        slopes = by_class(_along(request, result, moved, (-1,)), request.labels1)
    return result, (slopes.sum(-1), slopes)


def _soft_slopes(request: Request, moved: Arrays) -> Array:
    """Each class has a gradient as large as Z, so reverse mode finds them only as it needs them."""

    def columns(given: Arrays) -> Arrays:
        soft = given.keys() & {"membership"}
        return {name: jnp.moveaxis(given[name], -1, 0)[..., None] for name in soft}

    @jax.checkpoint
    def slope(column: tuple[Arrays, Arrays]) -> Array:
        result = _with_gradients(request._replace(n_classes=1, **column[0]), Wanted(), moved)
        return _along(request, result, moved | column[1], (-2, -1))

    entries, k = request.rows1.size, request.n_classes
    room = _BLOCK_ENTRIES.get(jax.default_backend(), 0)
    block = min(room // max(entries, 1), k) if type(entries * k) is int else 1
    size = block if block > 1 else None
    slopes = jax.lax.map(slope, (columns(request.arrays()), columns(moved)), batch_size=size)
    return jnp.moveaxis(slopes, 0, -1)


# A GPU would otherwise multiply in TF32.
@jax.default_matmul_precision("highest")
def _second_order(request: Request, wanted: Wanted, result: Result, moved: Arrays) -> Any:
    """The tangents of the gradients."""
    if request.terms == terms.MATRICES:
        return [matrix_curvature(result.gradient1, moved["rows1"], request.eps_sq is not None)]
    if request.membership is None and not request.has_direction():
        along: Arrays = dict(zip(DIRECTIONS, map(moved.get, ROWS), strict=True))
        return bind(request._replace(**along), wanted._replace(values=False))[2:]

    # Under a checkpoint, so that reverse mode skips this for a gradient that is only returned.
    @jax.checkpoint
    def plain(arrays: Arrays, moved: Arrays) -> Arrays:
        names = [name for name, keep in zip(DIFFERENTIABLE, wanted[1:], strict=True) if keep]
        return curvature(OPERATIONS, request._replace(**arrays), moved, names)

    return map(plain(request.arrays(), moved).get, DIFFERENTIABLE)
