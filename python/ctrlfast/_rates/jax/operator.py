"""The rates as one JAX operator, for jit, grad and vmap.

The forward pass computes the gradient from the same factorisation as the value, and the backward
pass scales it. A request travels as hashable `settings` and a dict of the arrays that it has.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero

from ctrlfast._arrays import Array
from ctrlfast._arrays.jax import JAX, is_concrete
from ctrlfast._arrays.numpy import NUMPY
from ctrlfast._rates import checks, execute, reference
from ctrlfast._rates.jax import callback
from ctrlfast._rates.terms import CLASS_RATES, Request, Result, Wanted

Arrays = dict[str, Any]

_DIFFERENTIABLE = ("rows1", "rows2", "membership")
_ARRAYS = (*_DIFFERENTIABLE, "labels1", "labels2", "eps_sq", "term_weights")


def _mapped(settings: Request, wanted: Wanted, arrays: Arrays) -> Result:
    """The callback, with each mapped axis turned into a batch axis of one call."""

    @jax.custom_batching.custom_vmap
    def call(arrays: Arrays) -> Result:
        return callback.varying_like(callback.call(settings, wanted, arrays), arrays)

    @call.def_vmap
    def over_axis(size: int, is_mapped: Any, arrays: Arrays) -> tuple[Result, Any]:
        mapped = {name: x for name, x in arrays.items() if is_mapped[0][name]}
        rank = arrays["rows1"].ndim + ("rows1" not in mapped)
        if "eps_sq" in mapped or rank > checks.MAX_BATCH_AXES + 2:
            result = jax.lax.map(lambda entry: call({**arrays, **entry}), mapped)
        else:
            result = call(
                {name: _lead(name, x, name in mapped, size, rank) for name, x in arrays.items()}
            )
        return result, jax.tree.map(lambda _: True, result)

    return call(arrays)


def _lead(name: str, x: Array, is_mapped: bool, size: int, rank: int) -> Array:
    """An input in the shape that goes with rows of `rank` axes, of which the first is mapped."""
    if name.startswith("labels"):
        return jnp.expand_dims(x, range(1, rank - x.ndim)) if is_mapped else x
    return x if is_mapped or name == "eps_sq" else jnp.broadcast_to(x, (size, *x.shape))


def _forward(settings: Request, wanted: Wanted, primals: Arrays) -> tuple[Result, Any]:
    arrays = {name: primal.value for name, primal in primals.items()}
    varied = {name for name, primal in primals.items() if primal.perturbed}
    if "eps_sq" in varied:
        varied |= {"rows1", "rows2"} & set(arrays)
    needed = wanted
    if settings.terms != CLASS_RATES or "membership" not in arrays:
        asked = zip(wanted[1:], _DIFFERENTIABLE, strict=True)
        needed = Wanted(wanted.values, *(keep or name in varied for keep, name in asked))
    # Through the operator itself, so that a second derivative reaches `_backward` and is refused.
    result = _differentiable(settings, needed, arrays)
    shown: Any = [x if keep else None for x, keep in zip(result, (True, *wanted), strict=True)]
    return Result(*shown), (arrays, result)


def _scaled_gradients(
    settings: Request, arrays: Arrays, saved: Result, total: Any, values: Any
) -> Any:
    if settings.terms != CLASS_RATES:
        return [None if x is None else x * total[..., None, None] for x in saved[2:]]
    values = values + total[..., None]
    if "membership" in arrays:
        wanted = Wanted(gradient1=True, gradient_membership=True)
        return _differentiable(settings, wanted, {**arrays, "term_weights": values})[2:]
    # Each row is in one term, so the cotangents scale the rows of the sum's gradient.
    gradient: Array = saved.gradient1
    labels = jnp.broadcast_to(arrays["labels1"], gradient.shape[:-1])
    return gradient * jnp.take_along_axis(values, labels, -1)[..., None], None, None


def _backward(
    settings: Request, wanted: Wanted, residuals: Any, cotangents: Result
) -> tuple[Arrays]:
    arrays, saved = residuals
    if not all(x is None or isinstance(x, SymbolicZero) for x in cotangents[2:]):
        raise RuntimeError("ctrlfast has no second derivatives in JAX")
    total, values = (
        jnp.zeros(x.shape, x.dtype) if isinstance(x, SymbolicZero) else x for x in cotangents[:2]
    )
    scaled = _scaled_gradients(settings, arrays, saved, total, values)
    found = {name: x for name, x in zip(_DIFFERENTIABLE, scaled, strict=True) if x is not None}
    if "eps_sq" in arrays:
        found["eps_sq"] = _eps_gradient(settings, arrays, found)
    return ({k: found[k].astype(x.dtype) if k in found else None for k, x in arrays.items()},)


def _eps_gradient(settings: Request, arrays: Arrays, gradients: Arrays) -> Array:
    """A rate depends on Z/ε alone, and a moment's on S/ε²."""
    if settings.terms == callback.MATRICES:
        S = jnp.tril(arrays["rows1"]) + jnp.tril(arrays["rows1"], -1).mT
        return -(S * gradients["rows1"]).sum() / arrays["eps_sq"]
    rows = [name for name in ("rows1", "rows2") if name in gradients]
    return -sum((arrays[name] * gradients[name]).sum() for name in rows) / (2 * arrays["eps_sq"])


_differentiable = jax.custom_vjp(_mapped, nondiff_argnums=(0, 1))
_differentiable.defvjp(_forward, _backward, symbolic_zeros=True)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _call(settings: Request, wanted: Wanted, arrays: Arrays) -> Result:
    """Under jit, so that a call outside jit is traced once for each shape and not each time."""
    arrays = jax.tree.map(callback.unsharded, arrays)
    result = _differentiable(settings, wanted, callback.varying_like(arrays, arrays))
    if settings.terms == CLASS_RATES or result.values is None:
        return result
    return result._replace(values=jax.lax.stop_gradient(result.values))


def _check_on_host(request: Request) -> None:
    """Raise for bad data where it can be read now. Later, XLA would wrap the error in its own."""
    if JAX.stream(request.rows1) is not None:
        return
    if isinstance(request.eps_sq, jax.Array) and is_concrete(request.eps_sq):
        checks.check_eps_sq(NUMPY, np.asarray(request.eps_sq), None)
    for y in (request.labels1, request.labels2):
        if y is not None and is_concrete(y):
            reference.check_classes(NUMPY, np.asarray(y), None, request.n_classes, None)
    if request.membership is not None and is_concrete(request.membership):
        reference.check_classes(
            NUMPY, None, np.asarray(request.membership), request.n_classes, None
        )


def rates(request: Request, wanted: Wanted) -> Result:
    """`execute.rates` for a request that is not checked yet, with a differentiable total."""
    return _checked(checks.check(JAX, request), wanted)


def factors(A: Array, eps_sq: Any, precision: str, backend: str, with_gradient: bool) -> Any:
    request = Request(callback.MATRICES, A, eps_sq=eps_sq, precision=precision, backend=backend)
    result = _checked(request, Wanted(gradient1=with_gradient))
    return result.total, result.gradient1


def _checked(request: Request, wanted: Wanted) -> Result:
    Z = request.rows1
    _check_on_host(request)
    backend = "reference" if execute.choose(JAX, Z, request.backend) is reference else "native"
    arrays = {name: x for name in _ARRAYS if (x := getattr(request, name)) is not None}
    if type(request.eps_sq) is float:
        # As an array, a new value needs no new compilation.
        arrays["eps_sq"] = np.asarray(request.eps_sq, JAX.result_dtype(Z))
    blank: Any = dict.fromkeys(_ARRAYS)
    return _call(request._replace(backend=backend, **blank), wanted, arrays)


def class_sizes(request: Request) -> Array:
    """Each class's rows or mass."""
    Z, y, k = request.rows1, request.labels1, request.n_classes
    dtype = JAX.result_dtype(Z)
    if request.membership is not None:
        return jax.lax.stop_gradient(callback.unsharded(request.membership)).sum(-2, dtype=dtype)
    if y is None:
        return jnp.full(1, Z.shape[-2], dtype)
    count = jnp.vectorize(functools.partial(jnp.bincount, length=k), signature="(n)->(k)")
    return count(callback.unsharded(y)).astype(dtype)
