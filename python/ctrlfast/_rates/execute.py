"""Run checked inputs on the backend that serves them."""

import functools
import warnings
from types import ModuleType

from ctrlfast._arrays import Array, Library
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


def choose(library: Library, like: Array, backend: str) -> ModuleType:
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


def rates(library: Library, request: Request, wanted: Wanted) -> Result:
    """Every term of a request, their weighted sum, and its gradients."""
    return choose(library, request.rows1, request.backend).rates(library, request, wanted)


def factors(
    library: Library,
    A: Array,
    eps_sq: Array | float | None,
    precision: str,
    backend: str,
    with_gradient: bool,
) -> tuple[Array, Array | None]:
    """½ logdet(I + (m/ε²)A), or logdet(A) where `eps_sq` is None, and the gradient."""
    return choose(library, A, backend).factors(library, A, eps_sq, precision, with_gradient)


def grams(
    library: Library, Z: Array, y: Array | None, membership: Array | None, k: int, backend: str
) -> tuple[Array, Array]:
    """Each class's Gram (..., k, d, d) and mass (..., k), in float64. Z may have no rows."""
    return choose(library, Z, backend).grams(library, Z, y, membership, k)


def products(
    library: Library,
    Z: Array,
    y: Array | None,
    membership: Array | None,
    operators: Array,
    backend: str,
) -> tuple[Array, Array | None]:
    """Σⱼ mᵢⱼzᵢMⱼ for each row and, with a membership, ½ zᵢMⱼzᵢᵀ for each weight.

    `operators` holds the symmetric Mⱼ: (..., k, d, d), float64, C order. This is the adjoint of
    `grams` when Mⱼ is twice the cotangent.
    """
    return choose(library, Z, backend).products(library, Z, y, membership, operators)
