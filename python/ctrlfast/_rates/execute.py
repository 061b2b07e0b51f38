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
    """The module `native` or the module `reference`."""
    if backend == "reference":
        return reference
    reason = native.missing_kernels(library, like)
    if reason is None:
        return native
    if backend == "native":
        raise RuntimeError(f"backend='native' cannot serve this call: {reason}")
    _warn_once(reason)
    return reference


def rates(library: Library[A], request: Request[A], wanted: Wanted) -> Result[A]:
    """Every term of a request, their weighted sum, and its gradients."""
    return choose(library, request.rows1, request.backend).rates(library, request, wanted)


def factors(
    library: Library[A],
    matrices: A,
    eps_sq: A | float | None,
    precision: str,
    backend: str,
    with_gradient: bool,
) -> tuple[A, A | None]:
    """With its gradient, ½ logdet(I + (m/ε²)S), or logdet(S) if `eps_sq` is None."""
    return choose(library, matrices, backend).factors(
        library, matrices, eps_sq, precision, with_gradient
    )


def grams(
    library: Library[A], Z: A, y: A | None, membership: A | None, k: int, backend: str
) -> tuple[A, A]:
    """Each class's Gram (..., k, d, d) and mass (..., k), in float64. Z may have no rows."""
    return choose(library, Z, backend).grams(library, Z, y, membership, k)


def products(
    library: Library[A],
    Z: A,
    y: A | None,
    membership: A | None,
    operators: A,
    backend: str,
) -> tuple[A, A | None]:
    """Σⱼ mᵢⱼzᵢMⱼ for each row and, with a membership, ½ zᵢMⱼzᵢᵀ for each weight.

    `operators` holds the symmetric Mⱼ: (..., k, d, d), float64, C order. This is the adjoint of
    `grams` when Mⱼ is twice the cotangent.
    """
    return choose(library, Z, backend).products(library, Z, y, membership, operators)
