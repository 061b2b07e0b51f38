"""The rates on JAX arrays: where a call runs, and what can be checked before it does."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.interpreters import ad

from ctrlfast._arrays.jax import JAX, is_concrete
from ctrlfast._arrays.numpy import NUMPY
from ctrlfast._rates import checks, execute, reference
from ctrlfast._rates.jax import ffi, plain, primitive, rules
from ctrlfast._rates.jax.ffi import Arrays, Job
from ctrlfast._rates.terms import Request, Result, Wanted

_INPUTS = ("rows1", "rows2", "labels1", "labels2", "membership", "eps_sq")

ad.primitive_jvps[primitive.PRIMITIVE] = rules.with_tangents


@functools.partial(jax.jit, static_argnums=0)
def _call(job: Job, arrays: Arrays) -> Arrays:
    """Under jit, so that a call outside jit is traced once for each shape and not each time."""
    return primitive.bind(job, primitive.alike(arrays))


def _check_on_host(arrays: Arrays, k: int) -> None:
    """Raise for bad data where it can be read now. Later, XLA would wrap the error in its own."""
    if JAX.stream(arrays["rows1"]) is not None:
        return
    for name, x in arrays.items():
        is_readable = isinstance(x, Array) and is_concrete(x) and x.is_fully_addressable
        if name.startswith("rows") or not is_readable:
            continue
        if name == "eps_sq":
            checks.check_eps_sq(NUMPY, np.asarray(x), None)
        elif name == "membership":
            reference.check_classes(NUMPY, None, np.asarray(x), k, None)
        else:
            reference.check_classes(NUMPY, np.asarray(x), None, k, None)


def _run(job: Job, backend: str, inputs: dict) -> Arrays:
    arrays = {name: x for name, x in inputs.items() if x is not None}
    Z = arrays["rows1"]
    _check_on_host(arrays, job.n_classes)
    if type(arrays.get("eps_sq")) is float:
        # As an array, a new value needs no new compilation.
        arrays["eps_sq"] = np.asarray(arrays["eps_sq"], ffi.result_dtype(Z))
    if execute.choose(JAX, Z, backend) is reference:
        job = job._replace(backend="reference")
    elif not ffi.HAS_HANDLERS:
        job = job._replace(backend="native")
    return _call(job, arrays)


def rates(request: Request, wanted: Wanted) -> Result[Array]:
    """`execute.rates` for an unchecked request, with derivatives."""
    request = checks.check(JAX, request)
    outputs = frozenset(name for name, keep in zip(wanted._fields, wanted, strict=True) if keep)
    job = Job(request.terms, request.n_classes, request.precision, outputs)
    return Result(**_run(job, request.backend, {name: getattr(request, name) for name in _INPUTS}))


def factors(
    A: Array, eps_sq: Array | float | None, precision: str, backend: str, with_gradient: bool
) -> tuple[Array, Array | None]:
    """`execute.factors`, with derivatives."""
    job = Job(None, 1, precision, frozenset(["gradient1"] if with_gradient else []))
    result = _run(job, backend, {"rows1": A, "eps_sq": eps_sq})
    return result["total"], result.get("gradient1")


def class_sizes(request: Request) -> Array:
    """Each class's rows or mass, with shape (..., k)."""
    Z, y, k = request.rows1, request.labels1, request.n_classes
    dtype = ffi.result_dtype(Z)
    if request.membership is not None:
        return jax.lax.stop_gradient(primitive.unsharded(request.membership)).sum(-2, dtype=dtype)
    sizes = Z.shape[-2] if y is None else plain.count(primitive.unsharded(y), k)
    return jnp.full((*Z.shape[:-2], k), sizes, dtype)
