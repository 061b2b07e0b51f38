"""Run checked inputs on the backend that serves them."""

import functools
import warnings
from types import ModuleType

from ctrlfast._arrays import Library
from ctrlfast._arrays.base import A
from ctrlfast._rates import native, reference
from ctrlfast._rates.terms import Request, Result, Wanted


@functools.cache
def _warn_once(reason: str) -> None:
    warnings.warn(
        f"{reason}, so ctrlfast uses its slower reference code. Pass backend='reference' to accept "
        "that in silence.",
        RuntimeWarning,
        stacklevel=2,
    )


def choose(library: Library[A], like: A, backend: str) -> ModuleType:
    """The module `native` or the module `reference`, which have the same functions."""
    return settle(backend, native.missing_kernels(library, like))


def settle(backend: str, reason: str | None) -> ModuleType:
    """The same, from the reason why the kernels cannot serve a call, or None if they can."""
    if backend == "reference":
        return reference
    if reason is None:
        return native
    if backend == "native":
        raise RuntimeError(f"backend='native' cannot serve this call: {reason}")
    _warn_once(reason)
    return reference


def rates(library: Library[A], request: Request[A], wanted: Wanted) -> Result[A]:
    """Every term of a request, their weighted sum and its gradients, or their derivatives."""
    backend = choose(library, request.rows1, request.backend)
    job = backend.hessian_products if request.has_direction() else backend.rates
    return job(library, request, wanted)
