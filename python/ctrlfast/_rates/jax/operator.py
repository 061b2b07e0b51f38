"""The rates on JAX arrays: where a call runs, and what can be checked before it does."""

import functools
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.interpreters import ad

from ctrlfast._arrays.jax import JAX, platform_of
from ctrlfast._arrays.numpy import NUMPY
from ctrlfast._rates import checks, reference
from ctrlfast._rates.jax import ffi, primitive, rules
from ctrlfast._rates.terms import Request, Result, Source, Wanted

ad.primitive_jvps[primitive.PRIMITIVE] = rules.with_tangents
ad.primitive_transposes[primitive.PRIMITIVE] = rules.transposed


@functools.partial(jax.jit, static_argnums=0)
def _call(job: ffi.Job, *operands: Array) -> Result[Array]:
    """Under jit, so that a call outside jit is traced once for each shape and not each time."""
    return primitive.bind(job.request(primitive.alike(operands)), job.wanted)


def _readable(x: Any) -> np.ndarray | None:
    return np.asarray(x) if platform_of(x) == "cpu" and x.is_fully_addressable else None


def _check_on_host(request: Request) -> None:
    """Raise for bad data where it can be read now. Later, XLA would wrap the error in its own."""
    if (eps_sq := _readable(request.eps_sq)) is not None:
        checks.check_eps_sq(NUMPY, eps_sq, None)
    for source in request.sources():
        y, soft, mask = map(_readable, source[1:4])
        # Labels and weights may be anything under a mask that cannot be read.
        if mask is not None or source.mask is None:
            reference.check_source(NUMPY, Source(None, y, soft, mask), request.n_classes)


def rates(request: Request, wanted: Wanted) -> Result[Array]:
    """`execute.rates` for an unchecked request, with derivatives."""
    return checked_rates(checks.check(JAX, request), wanted)


def checked_rates(request: Request, wanted: Wanted) -> Result[Array]:
    _check_on_host(request)
    if type(request.eps_sq) is float:
        # As an array, a new value needs no new compilation.
        eps_sq = np.asarray(request.eps_sq, JAX.result_dtype(request.rows1))
        request = request._replace(eps_sq=eps_sq)
    job, operands = ffi.split(request, wanted)
    return _call(job, *operands)
