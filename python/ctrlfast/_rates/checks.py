"""Put the arguments of a rate in the form that a backend takes, or say what is wrong with them.

A size that is only a symbol passes. The operator checks its request again when it runs.
"""

import functools
import math
import numbers
import operator
from typing import Any, NamedTuple

import numpy as np

from ctrlfast._arrays import Library, library_of, to_host
from ctrlfast._arrays.base import A, Shape
from ctrlfast._arrays.numpy import NUMPY, number_names, on_host, unboxed
from ctrlfast._rates.terms import BACKENDS, MATRICES, PRECISIONS, Request, Terms

MAX_ORDER = 16_384
MAX_ROWS = 2**30
MAX_CLASSES = 2**24
MAX_BATCH_AXES = 8

Pair = tuple[Any, Any]


def check_options(precision: str, backend: str, normalize: object = False) -> None:
    if normalize not in (False, True):
        raise TypeError(f"normalize must be True or False, not {normalize!r}")
    if precision not in PRECISIONS:
        raise ValueError(f"precision must be one of {PRECISIONS}, not {precision!r}")
    if backend not in BACKENDS:
        raise ValueError(f"backend must be one of {BACKENDS}, not {backend!r}")


def check_eps_sq(library: Library, eps_sq: Any, like: object) -> Any:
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


def require_classes(y: object, membership: object) -> None:
    if (y is None) == (membership is None):
        raise ValueError("pass either labels y or soft weights membership=, and not both")


def require_pairs(library: Library, Z: object, Z_hat: object, y: object) -> None:
    """Labels show whether Z and Ẑ have as many rows. Without them, this does."""
    if y is None and _differ(library, getattr(Z, "shape", ()), getattr(Z_hat, "shape", ())):
        raise ValueError("Z and Z_hat must be arrays of one shape; otherwise use rate_distance")


def check_order(order: int, name: str) -> None:
    if order > MAX_ORDER:
        raise ValueError(
            f"{name} needs a factorisation of order {order:,}, past the limit of {MAX_ORDER:,}; "
            "use fewer rows or fewer features"
        )


def check_rows_shape(library: Library, shape: Shape, name: str, may_be_empty: bool = False) -> None:
    exceeds = library.exceeds
    if len(shape) < 2 or (exceeds(1, shape[-2]) and not may_be_empty) or exceeds(1, shape[-1]):
        raise ValueError(
            f"{name} must have shape (..., n, d) with at least one row and one column, "
            f"not {tuple(shape)}; rows are samples"
        )
    if len(shape) > MAX_BATCH_AXES + 2:
        raise ValueError(f"{name} has over {MAX_BATCH_AXES} batch axes; reshape them into one")
    if exceeds(shape[-2], MAX_ROWS) or exceeds(shape[-1], MAX_ROWS):
        raise ValueError(
            f"{name} has shape {tuple(shape)}, past the limit of {MAX_ROWS:,} rows or columns; "
            "sum moments in chunks and call rate_from_moment"
        )


def _check_matrices(library: Library[A], request: Request) -> Request[A]:
    eps_sq, name = request.eps_sq, "A" if request.eps_sq is None else "S"
    matrices = library.floats(request.rows1, name)
    shape = matrices.shape
    if len(shape) < 2 or library.differ(shape[-1], shape[-2]):
        raise ValueError(f"{name} must be square, of shape (..., m, m), not {tuple(shape)}")
    if library.exceeds(shape[-1], MAX_ORDER):
        check_order(shape[-1], name)
    check_rows_shape(library, shape, name)
    eps_sq = None if eps_sq is None else check_eps_sq(library, eps_sq, matrices)
    return request._replace(rows1=matrices, eps_sq=eps_sq)


def _differ(library: Library, shape: Shape, other: Shape) -> bool:
    if len(shape) != len(other):
        return True
    return any(library.differ(a, b) for a, b in zip(shape, other, strict=True))


def _fits_rows(library: Library, shape: Shape, rows: Shape) -> bool:
    """Whether `shape` ends in the number of rows, and broadcasts over their batch axes."""
    if not 0 < len(shape) < len(rows) or library.differ(shape[-1], rows[-2]):
        return False
    sizes = zip(shape[:-1][::-1], rows[:-2][::-1], strict=False)
    return not any(library.differ(a, b) and library.differ(a, 1) for a, b in sizes)


def check_one_per_row(library: Library, shape: Shape, name: str, rows: Shape) -> None:
    if not _fits_rows(library, shape, rows):
        what = "boolean" if name.startswith("mask") else "label"
        raise ValueError(
            f"{name} must hold one {what} per row, with shape ({rows[-2]},) or "
            f"{tuple(rows[:-1])}, not {tuple(shape)}"
        )


def check_mask(library: Library[A], mask: Any, name: str, like: A) -> A | None:
    """A mask beside `like`. The kernels check that its integers are 0 or 1."""
    if mask is None:
        return None
    if library_of(mask) is NUMPY:
        mask = unboxed(on_host(mask, name))
    if not str(mask.dtype).removeprefix("torch.").startswith(("bool", "int", "uint")):
        raise TypeError(
            f"{name} must hold booleans, or the integers 0 and 1, not {mask.dtype}; pass one that "
            "is true for the rows that count. For weights pass membership= instead"
        )
    return library.labels(mask, name, like, is_mask=True)


def pair_masks(terms: Terms, first: Any, second: Any) -> Pair:
    """The masks of two inputs, from a public call's. One that is `True` keeps every row."""
    if first is None and second is None:
        return None, None
    names = _names(terms)
    if second is None and names is _LOOP:
        # Ẑ is Z after the loop, row for row.
        second = first
    if first is None or second is None:
        given, other = (names.mask2, names.mask1) if first is None else (names.mask1, names.mask2)
        raise ValueError(
            f"{given} was given without {other}; pass {other}={given} to share it, or {other}=True "
            "to keep every row of that input"
        )
    return None if first is True else first, None if second is True else second


def one_input(terms: Terms, Z: Any, y: Any, membership: Any, mask: Any, *settings: Any) -> Request:
    """A public call as a request. `settings` are the fields from `n_classes` to `normalize`."""
    if terms.within1.alpha_scale:
        require_classes(y, membership)
    return Request(terms, Z, None, y, None, membership, *settings, mask)  # type: ignore[call-arg]


def two_inputs(terms: Terms, rows: Pair, labels: Pair, masks: Pair, *settings: Any) -> Request:
    """The same for a call that has two of each."""
    masks = pair_masks(terms, *masks)
    return Request(terms, *rows, *labels, None, *settings, *masks)  # type: ignore[call-arg]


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


class _Names(NamedTuple):
    """What the caller calls each input. The last four are in the order of `BY_ROW`."""

    rows1: str
    rows2: str = ""
    labels1: str = "y"
    labels2: str = "y"
    mask1: str = "mask"
    mask2: str = "mask_hat"


_ONE, _LOOP = _Names("Z"), _Names("Z", "Z_hat")
_TWO = _Names("Z1", "Z2", "y1", "y2", "mask1", "mask2")


def _names(terms: Terms) -> _Names:
    return _LOOP if terms.pooled2.alpha_scale else _TWO if terms.joint.alpha_scale else _ONE


def _check_shapes(
    library: Library,
    names: _Names,
    may_be_empty: bool,
    rows1: Shape,
    rows2: Shape | None,
    membership: Shape | None,
    *by_row: Shape | None,
) -> None:
    check_rows_shape(library, rows1, names.rows1, may_be_empty)
    n, d = rows1[-2:]
    if rows2 is not None:
        check_rows_shape(library, rows2, names.rows2, may_be_empty)
        if _differ(library, (*rows1[:-2], d), (*rows2[:-2], rows2[-1])):
            raise ValueError(
                f"{names.rows1} and {names.rows2} must agree in their batch axes and their width "
                f"d, but have shapes {tuple(rows1)} and {tuple(rows2)}"
            )
        n = n + rows2[-2]
    if library.exceeds(d, MAX_ORDER) and (membership is not None or library.exceeds(n, MAX_ORDER)):
        check_order(d if membership is not None else min(n, d), names.rows1)
    for shape, name, rows in zip(by_row, names[2:], (rows1, rows2) * 2, strict=True):
        if shape is not None and rows is not None:
            check_one_per_row(library, shape, name, rows)
    if membership is None:
        return
    if not _fits_rows(library, membership[:-1], rows1):
        raise ValueError(
            f"membership must have a row of class weights per row of Z, with shape "
            f"({n}, k) or {tuple(rows1[:-1])} + (k,), not {tuple(membership)}"
        )
    if library.exceeds(1, membership[-1]) or library.exceeds(membership[-1], MAX_CLASSES):
        check_class_count(membership[-1])


_check_shapes_once = functools.lru_cache(1024)(_check_shapes)


def without_masked(y: Any, mask: Any, name: str) -> Any:
    """Labels, of which those that are masked and might not convert have been replaced.

    Padding such as NaN, None or "[PAD]" takes the value of a label that counts.
    """
    if mask is None or y is None or library_of(y) is not NUMPY:
        return y
    y = on_host(y, name)
    if y.dtype.kind in "biu" or y.shape[-1:] != mask.shape[-1:] or not y.size:
        return y
    y, keep = np.broadcast_arrays(y, to_host(mask) != 0)
    return np.where(keep, y, y[keep][0]) if keep.any() else np.zeros(y.shape, int)


def _labels(
    library: Library[A], request: Request, like: A, names: _Names, masks: Pair
) -> tuple[A, A | None]:
    y1 = without_masked(request.labels1, masks[0], names.labels1)
    y2 = without_masked(request.labels2, masks[1], names.labels2)
    y2 = None if y2 is y1 else y2
    may_be_names = y1.dtype.kind != "i" if type(y1) is np.ndarray else library_of(y1) is NUMPY
    if may_be_names:
        y1, y2 = number_names(y1, y2)
    first = library.labels(y1, names.labels1, like)
    if not names.rows2:
        return first, None
    return first, first if y2 is None else library.labels(y2, names.labels2, like)


def check(library: Library[A], request: Request, may_be_empty: bool = False) -> Request[A]:
    """The request with its arrays converted and its classes counted."""
    check_options(request.precision, request.backend, request.normalize)
    if request.terms == MATRICES:
        return _check_matrices(library, request)
    names, k, is_eager = _names(request.terms), request.n_classes, library.is_eager()
    Z1 = library.floats(request.rows1, names.rows1)
    Z2 = library.floats(request.rows2, names.rows2, Z1) if names.rows2 else None
    mask1 = check_mask(library, request.mask1, names.mask1, Z1)
    mask2 = check_mask(library, request.mask2, names.mask2, Z1)
    y1 = y2 = None
    if request.labels1 is not None:
        y1, y2 = _labels(library, request, Z1, names, (mask1, mask2))
    soft = request.membership
    soft = None if soft is None else library.floats(soft, "membership", Z1)
    shapes = [None if x is None else x.shape for x in (Z2, soft, y1, y2, mask1, mask2)]
    check_shapes: Any = _check_shapes_once if is_eager else _check_shapes
    check_shapes(library, names, may_be_empty, Z1.shape, *shapes)

    if Z2 is not None and Z2.dtype != Z1.dtype:
        xp = library.xp
        dtype = xp.float64 if Z1.dtype == xp.float64 or Z2.dtype == xp.float64 else xp.float32
        Z1, Z2 = library.cast(Z1, dtype), library.cast(Z2, dtype)
    if y1 is not None:
        if k is None:
            k = library.count_classes(y1, mask1)
            if y2 is not None and (y2 is not y1 or mask2 is not mask1):
                k = max(k, library.count_classes(y2, mask2))
        k = check_class_count(k)
    elif soft is not None:
        if k is not None and library.differ(k, soft.shape[-1]):
            raise ValueError(
                f"n_classes is {k} but membership has {soft.shape[-1]} columns; leave n_classes out"
            )
        k, batch = soft.shape[-1], Z1.shape[:-2]
        if batch and (not is_eager or soft.shape[:-2] != batch):
            soft = library.xp.broadcast_to(soft, (*batch, *soft.shape[-2:]))
    else:
        k = 1
    return request._replace(
        rows1=Z1,
        rows2=Z2,
        labels1=y1,
        labels2=y2,
        membership=soft,
        n_classes=k,
        eps_sq=check_eps_sq(library, request.eps_sq, Z1),
        mask1=mask1,
        mask2=mask2,
        normalize=bool(request.normalize),
    )
