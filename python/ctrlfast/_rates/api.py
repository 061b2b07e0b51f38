"""The public rates. Each is a short description of its terms."""

from collections.abc import Iterable
from types import ModuleType
from typing import Any

import numpy as np

from ctrlfast._arrays import Array, is_tensor, library_of, needs_jax
from ctrlfast._arrays.numpy import NUMPY
from ctrlfast._rates import checks, execute, native, terms
from ctrlfast._rates.terms import Request, Wanted


def _operator(first: object, others: Iterable[object]) -> ModuleType | None:
    """For inputs that differentiate, the module with their `rates` and `factors`."""
    if is_tensor(first):
        import ctrlfast._rates.torch.operator as for_torch

        return for_torch
    if needs_jax(first, others):
        import ctrlfast._rates.jax.operator as for_jax

        return for_jax
    return None


def _sum_to_shape(gradient: Array, shape: tuple[int, ...]) -> Array:
    """The gradient for an input that was broadcast from `shape`."""
    padded = (1,) * (gradient.ndim - len(shape)) + tuple(shape)
    axes = tuple(axis for axis, size in enumerate(padded) if size != gradient.shape[axis])
    return (gradient.sum(axes) if axes else gradient).reshape(shape)


def _evaluate(request: Request, return_grad: bool) -> Any:
    per_class = request.terms is terms.CLASS_RATES
    paired, soft = request.rows2 is not None, request.membership is not None
    wanted = Wanted(per_class, return_grad, return_grad and paired, return_grad and soft)
    operator = _operator(request.rows1, request)
    if operator is None:
        library = library_of(request.rows1)
        result = execute.rates(library, native.checked(library, request)[0], wanted)
    else:
        result = operator.rates(request, wanted)
    value: Array = result.values if per_class else result.total
    if operator is None and library is NUMPY:
        value = value[()]
    if not return_grad:
        return value
    if soft:
        given: Array = request.membership
        shape = given.shape if hasattr(given, "shape") else np.shape(given)
        return value, (result.gradient1, _sum_to_shape(result.gradient_membership, shape))
    return value, ((result.gradient1, result.gradient2) if paired else result.gradient1)


def _factor(A: Any, name: str, eps_sq: Any, return_grad: bool, precision: str, backend: str) -> Any:
    operator = _operator(A, [eps_sq])
    library = library_of(A)
    if operator is not None and library is NUMPY:
        library = library_of(eps_sq)
    checks.check_options(precision, backend)
    A = checks.check_square(library, A, name)
    eps_sq = checks.check_eps_sq(library, eps_sq, A) if name == "S" else None
    if operator is None:
        value, gradient = execute.factors(library, A, eps_sq, precision, backend, return_grad)
    else:
        value, gradient = operator.factors(A, eps_sq, precision, backend, return_grad)
    if library is NUMPY:
        value = value[()]
    return (value, gradient) if return_grad else value


def coding_rate(
    Z: Array,
    *,
    eps_sq: float | Array,
    return_grad: bool = False,
    precision: str = "auto",
    backend: str = "auto",
) -> Any:
    """The coding rate R(Z) = ½ logdet(I + d/(nε²) ZᵀZ).

    Args:
        Z: Shape (..., n, d), rows being samples. A NumPy, CuPy, PyTorch or JAX array.
        eps_sq: The squared distortion ε², as a number or a one-element array beside `Z`.
        return_grad: Also return the gradient, as `(value, gradient)`. PyTorch and JAX inputs
            differentiate by themselves as well.
        precision: "auto" redoes ill-conditioned float32 terms in float64, which keeps values
            within 1e-4 and gradients within 1e-3. "float64" and "float32" force one type.
        backend: "native" raises where the kernels cannot serve the call, and "auto" warns once
            and uses "reference", which is plain array code.

    Returns:
        Shape (...), in the array type of `Z` and on its device. It is float64 for float64 or
        integer input, otherwise float32. A batch entry with a NaN or Inf in it gives NaN.
    """
    request = Request(
        terms=terms.CODING_RATE, rows1=Z, eps_sq=eps_sq, precision=precision, backend=backend
    )
    return _evaluate(request, return_grad)


def class_rates(
    Z: Array,
    y: Array | None = None,
    *,
    eps_sq: float | Array,
    n_classes: int | None = None,
    membership: Array | None = None,
    return_grad: bool = False,
    precision: str = "auto",
    backend: str = "auto",
) -> Any:
    """The coding rate R(Zⱼ) of each class, with shape (..., k). An absent class gives 0.

    Args:
        y: Labels 0…k-1 of shape (n,) or (..., n), in any order. Strings are numbered in
            sorted order.
        n_classes: k, by default the largest label plus one. Given it, a GPU call never waits for
            the device. It is required under jit, compile and graph capture.
        membership: Non-negative weights of shape (..., n, k) in place of `y`. Then nⱼ = Σᵢ mᵢⱼ,
            the class Gram is Zᵀdiag(mⱼ)Z, and the gradient is a pair, for `Z` and for them.

    The gradient is that of the sum over classes. Other arguments are as in `coding_rate`.
    """
    checks.require_classes(y, membership)
    request = Request(
        terms=terms.CLASS_RATES,
        rows1=Z,
        labels1=y,
        membership=membership,
        n_classes=n_classes,
        eps_sq=eps_sq,
        precision=precision,
        backend=backend,
    )
    return _evaluate(request, return_grad)


def rate_reduction(
    Z: Array,
    y: Array | None = None,
    *,
    eps_sq: float | Array,
    n_classes: int | None = None,
    membership: Array | None = None,
    return_grad: bool = False,
    precision: str = "auto",
    backend: str = "auto",
) -> Any:
    """The rate reduction ΔR = R(Z) - Σⱼ (nⱼ/n) R(Zⱼ). Arguments are as in `class_rates`."""
    checks.require_classes(y, membership)
    request = Request(
        terms=terms.RATE_REDUCTION,
        rows1=Z,
        labels1=y,
        membership=membership,
        n_classes=n_classes,
        eps_sq=eps_sq,
        precision=precision,
        backend=backend,
    )
    return _evaluate(request, return_grad)


def rate_distance(
    Z1: Array,
    Z2: Array,
    y1: Array | None = None,
    y2: Array | None = None,
    *,
    eps_sq: float | Array,
    n_classes: int | None = None,
    return_grad: bool = False,
    precision: str = "auto",
    backend: str = "auto",
) -> Any:
    """The distance R([Z1; Z2]) - (n₁R(Z1) + n₂R(Z2))/(n₁ + n₂), which is at least 0.

    With labels it is the sum of that over the classes; `y2` defaults to `y1`. The gradient is a
    pair, for `Z1` and `Z2`. Other arguments are as in `class_rates`.
    """
    if y1 is None and y2 is not None:
        raise ValueError("y2 was given without y1; pass labels for both inputs, or for neither")
    request = Request(
        terms=terms.RATE_DISTANCE,
        rows1=Z1,
        rows2=Z2,
        labels1=y1,
        labels2=y1 if y2 is None else y2,
        n_classes=n_classes,
        eps_sq=eps_sq,
        precision=precision,
        backend=backend,
    )
    return _evaluate(request, return_grad)


def ctrl_objective(
    Z: Array,
    Z_hat: Array,
    y: Array,
    *,
    eps_sq: float | Array,
    n_classes: int | None = None,
    return_grad: bool = False,
    precision: str = "auto",
    backend: str = "auto",
) -> Any:
    """ΔR(Z) + ΔR(Ẑ) + Σⱼ distance(Zⱼ, Ẑⱼ), from 3k + 2 factorisations.

    The gradient is a pair, for `Z` and `Z_hat`. Other arguments are as in `class_rates`.
    """
    if y is None:
        raise ValueError("y must hold one label per row; without classes use rate_distance")
    request = Request(
        terms=terms.CTRL_OBJECTIVE,
        rows1=Z,
        rows2=Z_hat,
        labels1=y,
        labels2=y,
        n_classes=n_classes,
        eps_sq=eps_sq,
        precision=precision,
        backend=backend,
    )
    return _evaluate(request, return_grad)


def rate_from_moment(
    S: Array,
    *,
    eps_sq: float | Array,
    return_grad: bool = False,
    precision: str = "auto",
    backend: str = "auto",
) -> Any:
    """The coding rate ½ logdet(I + (d/ε²) S) from the moment S = ZᵀZ/n, of shape (..., d, d).

    Only the lower triangle is read, and the gradient is symmetric. Sum S in float64: what rounding
    has taken from it cannot be won back here. Other arguments are as in `coding_rate`.
    """
    return _factor(S, "S", eps_sq, return_grad, precision, backend)


def logdet(
    A: Array, *, return_grad: bool = False, precision: str = "auto", backend: str = "auto"
) -> Any:
    """The log-determinant of symmetric positive definite matrices of shape (..., m, m).

    Only the lower triangle is read. The gradient is A⁻¹. An indefinite or non-finite matrix gives
    NaN. A singular one gives NaN or the finite logdet of a rounding error, so NaN is no test of
    rank. Other arguments are as in `coding_rate`.
    """
    return _factor(A, "A", None, return_grad, precision, backend)
