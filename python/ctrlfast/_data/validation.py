"""Checks of the rows and labels that users pass, for every kind of input in `kinds.py` alike."""

import math
import numbers
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.utils.multiclass import type_of_target
from sklearn.utils.validation import check_array, column_or_1d

from ctrlfast._arrays import Array, asarray_like, float_type, on_device, to_host
from ctrlfast._data import kinds
from ctrlfast._data.stored import StoredRows


def check_matrix(X: Any, *, name: str = "X", large: bool = False) -> Array:
    """X as a non-empty real matrix. A CuPy array stays on its device.

    The result is dense, finite, and float32 or float64. With `large`, X is neither read nor
    converted, and may be sparse (it becomes CSR), a Dask array or `StoredRows`: the caller
    converts a piece at a time, and calls `check_finite` on what it computes.
    """
    X = kinds.as_rows(X, name)
    if kinds.is_dask(X) and not large:
        X = kinds.as_rows(X.compute(), name)
    if not (on_device(X) or kinds.is_dask(X) or (large and isinstance(X, StoredRows))):
        X = check_array(
            X, accept_sparse="csr" if large else False, ensure_all_finite=False, input_name=name
        )
    if X.ndim != 2 or 0 in X.shape:
        raise ValueError(f"{name} must be a non-empty 2D array of rows, not of shape {X.shape}")
    if X.dtype.kind not in "biuf":
        raise ValueError(f"{name} must hold real numbers, not {X.dtype}")
    if large:
        return X
    X = X.astype(float_type(X), copy=False)
    check_finite(X, X, name=name)
    return X


def check_finite(result: Array, X: Array, *, name: str = "X") -> None:
    """Raise if `result`, which was computed from all of X, is not finite, and say why."""
    if _is_finite(result):
        return
    if result is not X and _is_finite(X):
        raise ValueError(f"the products of {name} overflow {result.dtype}: scale {name} down")
    raise ValueError(f"{name} contains NaN or infinity: drop or impute missing values")


def _is_finite(array: Array) -> bool:
    if isinstance(array, StoredRows):
        return all(_is_finite(slab) for _, slab in array.slabs())
    values: Any = array.data if sparse.issparse(array) else array
    # NaN and both infinities reach the extremes, and these need no mask as large as the array.
    return values.size == 0 or (math.isfinite(values.min()) and math.isfinite(values.max()))


def host_labels(y: Any) -> np.ndarray:
    """Class labels as a NumPy vector."""
    if y is None:
        raise ValueError("this estimator requires y to be passed, but the target y is None")
    given = kinds.as_labels(y)
    y = column_or_1d(np.asarray(given), warn=True)
    if isinstance(given, list | tuple) and y.dtype.kind in "fU":
        # NumPy turns a list of mixed types into strings or floats, and NaN into "nan".
        exact = _of_one_type(np.array(given, object).ravel())
        y = y if exact.dtype == object else exact
    elif y.dtype.kind in "OST":
        y = _of_one_type(y.astype(object, copy=False))
    if y.dtype.kind == "f" and not np.isfinite(y).all():
        raise _missing_label(int(np.isfinite(y).argmin()))
    if y.dtype.kind not in "biuU" and (kind := type_of_target(y)) not in ("binary", "multiclass"):
        raise ValueError(f"Unknown label type: {kind}. y must hold integers or strings")
    return y


def _of_one_type(y: np.ndarray) -> np.ndarray:
    """Labels that are Python objects, as strings or as an array of numbers."""
    types = set(map(type, y))
    if all(issubclass(kind, str) for kind in types):
        return y
    if all(issubclass(kind, bytes) for kind in types):
        return np.array([label.decode() for label in y])
    if all(issubclass(kind, numbers.Integral) and kind is not bool for kind in types):
        values = list(map(int, y))
        return np.array(values, _integer_type(min(values), max(values)))
    for index, label in enumerate(y):
        if kinds.is_missing(label):
            raise _missing_label(index)
    if any(issubclass(kind, str | bytes) for kind in types):
        raise ValueError("y mixes strings with other values: give every row a label of one type")
    return np.array(y.tolist())


def _missing_label(index: int) -> ValueError:
    return ValueError(
        f"y contains NaN, infinity or a missing label at index {index}: drop or label that row"
    )


def _integer_type(lowest: int, highest: int) -> type[np.integer]:
    for dtype in (np.int64, np.uint64):
        if np.iinfo(dtype).min <= lowest and highest <= np.iinfo(dtype).max:
            return dtype
    raise ValueError(f"no integer type holds labels from {lowest} to {highest}: use strings")


def comparable_labels(*labels: np.ndarray) -> list[np.ndarray]:
    """The vectors in types that compare exactly. NumPy joins int64 and uint64 as rounded floats."""
    filled = [y for y in labels if len(y)]
    types = {y.dtype.kind for y in filled}
    if len(types) < 2 or not types <= set("iuf"):
        return list(labels)
    dtype = _integer_type(min(int(y.min()) for y in filled), max(int(y.max()) for y in filled))
    return [y.astype(dtype) for y in labels]


def encode_labels(y: Any, n_rows: int) -> tuple[np.ndarray, np.ndarray]:
    """The sorted distinct labels, and each row's index among them. Both are on the host."""
    y = host_labels(y)
    if len(y) != n_rows:
        raise ValueError(f"X has {n_rows} rows but y has {len(y)} labels")
    return np.unique(y, return_inverse=True)


def labels_at(classes: np.ndarray, indices: Array) -> Array:
    """`classes[indices]`: on the device of `indices`, unless the labels are not numbers."""
    if classes.dtype.kind in "biuf":
        return asarray_like(classes, indices)[indices]
    return classes[to_host(indices)]
