"""The rates on JAX arrays: where a call runs, and what can be checked before it does."""

import functools

import jax
import numpy as np
from jax import Array
from jax.interpreters import ad

from ctrlfast._arrays.jax import JAX, platform_of
from ctrlfast._arrays.numpy import NUMPY
from ctrlfast._rates import checks, reference
from ctrlfast._rates.jax import ffi, primitive, rules
from ctrlfast._rates.jax.ffi import Arrays, Job
from ctrlfast._rates.terms import ARRAYS, Request, Result, Source, Wanted

ad.primitive_jvps[primitive.PRIMITIVE] = rules.with_tangents
ad.primitive_transposes[primitive.PRIMITIVE] = rules.transposed


@functools.partial(jax.jit, static_argnums=0)
def _call(job: Job, arrays: Arrays) -> Arrays:
    """Under jit, so that a call outside jit is traced once for each shape and not each time."""
    return primitive.bind(job, primitive.alike(arrays))


def _check_on_host(arrays: Arrays, k: int) -> None:
    """Raise for bad data where it can be read now. Later, XLA would wrap the error in its own."""
    known = {
        name: np.asarray(x)
        for name, x in arrays.items()
        if not name.startswith("rows") and platform_of(x) == "cpu" and x.is_fully_addressable
    }
    if "eps_sq" in known:
        checks.check_eps_sq(NUMPY, known["eps_sq"], None)
    for y, mask in [("labels1", "mask1"), ("labels2", "mask2")][: 1 + ("rows2" in arrays)]:
        # Labels and weights may be anything under a mask that cannot be read.
        if mask in known or mask not in arrays:
            soft = known.get("membership") if y == "labels1" else None
            reference.check_source(NUMPY, Source(None, known.get(y), soft, known.get(mask)), k)


def _run(job: Job, inputs: dict) -> Arrays:
    arrays = {name: x for name, x in inputs.items() if x is not None}
    _check_on_host(arrays, job.n_classes)
    if type(arrays.get("eps_sq")) is float:
        # As an array, a new value needs no new compilation.
        arrays["eps_sq"] = np.asarray(arrays["eps_sq"], ffi.result_dtype(arrays["rows1"]))
    return _call(job, arrays)


def rates(request: Request, wanted: Wanted) -> Result[Array]:
    """`execute.rates` for an unchecked request, with derivatives."""
    return checked_rates(checks.check(JAX, request), wanted)


def checked_rates(request: Request, wanted: Wanted) -> Result[Array]:
    outputs = frozenset(name for name, keep in zip(wanted._fields, wanted, strict=True) if keep)
    settings = request.precision, outputs, request.backend, request.normalize
    job = Job(request.terms, request.n_classes, *settings)
    return Result(**_run(job, {name: getattr(request, name) for name in ARRAYS}))


def factors(
    A: Array, eps_sq: Array | float | None, precision: str, backend: str, with_gradient: bool
) -> tuple[Array, Array | None]:
    """`execute.factors`, with derivatives."""
    job = Job(None, 1, precision, frozenset(["gradient1"] if with_gradient else []), backend)
    result = _run(job, {"rows1": A, "eps_sq": eps_sq})
    return result["total"], result.get("gradient1")
