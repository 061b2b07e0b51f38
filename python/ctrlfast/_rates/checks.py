"""Turn the arguments of a rate into a `Request`, or say what is wrong with them."""

import math
import numbers
import operator
from typing import Any

import numpy as np

from ctrlfast._arrays import Array, Library, library_of
from ctrlfast._arrays.numpy import NUMPY, number_names
from ctrlfast._rates.terms import BACKENDS, PRECISIONS, Request, Terms

MAX_ORDER = 16_384
MAX_ROWS = 2**30
MAX_CLASSES = 2**24
MAX_BATCH_AXES = 8


def check_options(precision: str, backend: str) -> None:
    if precision not in PRECISIONS:
        raise ValueError(f"precision must be one of {PRECISIONS}, not {precision!r}")
    if backend not in BACKENDS:
        raise ValueError(f"backend must be one of {BACKENDS}, not {backend!r}")


def check_eps_sq(library: Library, eps_sq: Any, like: Array) -> Array | float:
    """ε² as a positive float, or as a one-element array that only the kernels will read."""
    if type(eps_sq) is not float:
        if isinstance(eps_sq, numbers.Real) and not isinstance(eps_sq, bool):
            eps_sq = float(eps_sq)
        elif hasattr(eps_sq, "shape") and math.prod(eps_sq.shape) == 1:
            owner = NUMPY if library_of(eps_sq) is NUMPY else library
            eps_sq = owner.scalar(eps_sq, "eps_sq", like)
            if type(eps_sq) is not float:
                return eps_sq
        else:
            raise TypeError(f"eps_sq must be one positive number, not a {type(eps_sq).__name__}")
    if not 0 < eps_sq < math.inf:
        raise ValueError(f"eps_sq must be positive and finite, not {eps_sq}")
    return eps_sq


def require_classes(y: Any, membership: Any) -> None:
    if (y is None) == (membership is None):
        raise ValueError("pass either labels y or soft weights membership=, and not both")


def check_order(order: int, name: str) -> None:
    if order > MAX_ORDER:
        raise ValueError(
            f"{name} needs a factorisation of order {order:,}, past the limit of {MAX_ORDER:,}; "
            "use fewer rows or fewer features"
        )


def check_batched_rows(
    library: Library, Z: Any, name: str, like: Array = None, may_be_empty: bool = False
) -> Array:
    Z = library.floats(Z, name, like)
    shape = Z.shape
    if len(shape) < 2 or (shape[-2] == 0 and not may_be_empty) or shape[-1] == 0:
        raise ValueError(
            f"{name} must have shape (..., n, d) with at least one row and one column, "
            f"not {tuple(shape)}; rows are samples"
        )
    if len(shape) > MAX_BATCH_AXES + 2:
        raise ValueError(f"{name} has over {MAX_BATCH_AXES} batch axes; reshape them into one")
    if shape[-2] > MAX_ROWS or shape[-1] > MAX_ROWS:
        raise ValueError(
            f"{name} has shape {tuple(shape)}, past the limit of {MAX_ROWS:,} rows or columns; "
            "sum moments in chunks and call rate_from_moment"
        )
    return Z


def check_square(library: Library, A: Any, name: str) -> Array:
    A = library.floats(A, name)
    if A.ndim < 2 or A.shape[-1] != A.shape[-2]:
        raise ValueError(f"{name} must be square, of shape (..., m, m), not {tuple(A.shape)}")
    check_order(A.shape[-1], name)
    return check_batched_rows(library, A, name)


def _broadcasts(shape: tuple[int, ...], batch: tuple[int, ...]) -> bool:
    if len(shape) > len(batch):
        return False
    return all(a == b or a == 1 for a, b in zip(shape[::-1], batch[::-1], strict=False))


def check_labels(library: Library, y: Any, name: str, Z: Array) -> Array:
    y = library.labels(y, name, Z)
    shape, n = y.shape, Z.shape[-2]
    if (
        not shape
        or shape[-1] != n
        or (len(shape) > 1 and not _broadcasts(shape[:-1], Z.shape[:-2]))
    ):
        raise ValueError(
            f"{name} must hold one label per row, with shape ({n},) or {tuple(Z.shape[:-1])}, "
            f"not {tuple(shape)}"
        )
    return y


def check_membership(library: Library, membership: Any, Z: Array) -> Array:
    membership = library.floats(membership, "membership", Z)
    shape, leading = tuple(membership.shape), tuple(Z.shape[:-1])
    if len(shape) < 2 or shape[-2] != leading[-1] or not _broadcasts(shape[:-1], leading):
        raise ValueError(
            f"membership must have a row of class weights per row of Z, with shape "
            f"({leading[-1]}, k) or {leading} + (k,), not {shape}"
        )
    if shape[:-1] == leading:
        return membership
    return library.xp.broadcast_to(membership, (*leading, shape[-1]))


def check_class_count(n_classes: Any) -> int:
    try:
        count = operator.index(n_classes)
    except TypeError:
        raise TypeError(f"n_classes must be an integer, not {n_classes!r}") from None
    if not 1 <= count <= MAX_CLASSES:
        raise ValueError(
            f"there must be 1 to {MAX_CLASSES:,} classes, not {count:,}; check n_classes, and "
            "number the labels 0…k-1 with np.unique(y, return_inverse=True)[1]"
        )
    return count


def _second_rows(
    library: Library, Z1: Array, Z2: Any, names: tuple[str, ...], may_be_empty: bool
) -> tuple[Array, ...]:
    Z2 = check_batched_rows(library, Z2, names[1], Z1, may_be_empty)
    if Z2.shape[:-2] != Z1.shape[:-2] or Z2.shape[-1] != Z1.shape[-1]:
        raise ValueError(
            f"{names[0]} and {names[1]} must agree in their batch axes and their width d, "
            f"but have shapes {tuple(Z1.shape)} and {tuple(Z2.shape)}"
        )
    if Z2.dtype == Z1.dtype:
        return Z1, Z2
    xp = library.xp
    dtype = xp.float64 if Z1.dtype == xp.float64 or Z2.dtype == xp.float64 else xp.float32
    return library.cast(Z1, dtype), library.cast(Z2, dtype)


def _may_be_names(y: Any) -> bool:
    if type(y) is np.ndarray:
        return y.dtype.kind != "i"
    return y is not None and library_of(y) is NUMPY


def check_request(
    library: Library,
    terms: Terms,
    names: tuple[str, ...],
    Z1: Any,
    Z2: Any,
    y1: Any,
    y2: Any,
    membership: Any,
    n_classes: Any,
    eps_sq: Any,
    precision: str,
    backend: str,
    may_be_empty: bool = False,
) -> Request:
    """`names` are the caller's own for Z1, Z2, y1 and y2. With no name for Z2 there is no Z2."""
    check_options(precision, backend)
    Z1 = check_batched_rows(library, Z1, names[0], None, may_be_empty)
    n, d = Z1.shape[-2:]
    if names[1]:
        Z1, Z2 = _second_rows(library, Z1, Z2, names, may_be_empty)
        n = n + Z2.shape[-2]
    check_order(d if membership is not None else min(n, d), names[0])

    if y1 is not None:
        if _may_be_names(y1):
            y1, y2 = number_names(y1, y2)
        y1 = check_labels(library, y1, names[2], Z1)
        if Z2 is not None:
            y2 = check_labels(library, y1 if y2 is None else y2, names[3], Z2)
        if n_classes is None:
            n_classes = library.count_classes(y1)
            if y2 is not None and y2 is not y1:
                n_classes = max(n_classes, library.count_classes(y2))
    elif membership is not None:
        membership = check_membership(library, membership, Z1)
        if n_classes is not None and n_classes != membership.shape[-1]:
            raise ValueError(
                f"n_classes is {n_classes} but membership has {membership.shape[-1]} columns; "
                "leave n_classes out"
            )
        n_classes = membership.shape[-1]
    else:
        n_classes = 1
    n_classes = check_class_count(n_classes)
    eps_sq = check_eps_sq(library, eps_sq, Z1)
    return Request(terms, Z1, Z2, y1, y2, membership, n_classes, eps_sq, precision, backend)
