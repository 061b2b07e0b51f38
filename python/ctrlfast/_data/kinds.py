"""The kinds of input that estimators take, and the few that they compute on.

Rows become a NumPy, CuPy or Dask array, a SciPy sparse matrix, or `StoredRows`. No library of
arrays or frames is imported here, and narwhals only once a frame has come.
"""

import re
import sys
from types import SimpleNamespace
from typing import Any

import numpy as np
import sklearn
from scipy import sparse

from ctrlfast._arrays import Array, on_device, to_host
from ctrlfast._data.stored import StoredRows
from ctrlfast._data.vectors import (
    column_values,
    feature_names,
    is_vector,
    side_by_side,
    source_columns,
)

_SKLEARN = tuple(map(int, re.findall(r"\d+", sklearn.__version__)[:2]))


def _is(x: object, module: str, *names: str) -> bool:
    loaded = sys.modules.get(module)
    return loaded is not None and isinstance(x, tuple(getattr(loaded, name) for name in names))


def _is_frame(x: object) -> bool:
    return (
        _is(x, "pandas", "DataFrame") or _is(x, "polars", "DataFrame") or _is(x, "pyarrow", "Table")
    )


def _is_series(x: Any) -> bool:
    """Whether `x` is a column that may mark missing values in a way of its own."""
    if _is(x, "pandas", "Series"):
        return not isinstance(x.dtype, np.dtype)
    return _is(x, "polars", "Series") or _is(x, "pyarrow", "ChunkedArray")


def _wrapped(x: Any) -> Any:
    """A frame or series of any library, behind narwhals' one interface."""
    import narwhals.stable.v2 as nw

    return nw.from_native(x, eager_only=True, allow_series=True)


def is_dask(x: object) -> bool:
    """Whether `x` is a Dask array, frame or series."""
    return _is(x, "dask.array", "Array") or _is(x, "dask.dataframe", "DataFrame", "Series")


def is_missing(label: object) -> bool:
    """Whether `label` is None, NaN or pandas' NA."""
    return label is None or _is(label, "pandas.api.typing", "NAType") or bool(label != label)


def collected(X: Any) -> Any:
    """X, or for a lazy polars frame or an Arrow batch the table that it stands for."""
    if _is(X, "polars", "LazyFrame"):
        return X.collect()
    return sys.modules["pyarrow"].table(X) if _is(X, "pyarrow", "RecordBatch") else X


def columns_for(model: Any, X: Any) -> Any:
    """X, or the columns that `model` takes of it, if it was fitted on a column of vectors.

    For a model that is not fitted yet, pass None. A named series of vectors becomes a frame.
    """
    X, features = collected(X), list(getattr(model, "feature_names_in_", ()))
    if _holds_vectors(X) and isinstance(name := getattr(X, "name", None), str) and name:
        return X.to_frame() if model is None or source_columns(features, ()) == [name] else X
    present = column_names(X) if _is_frame(X) else []
    wanted = source_columns(features, present)
    if wanted == features or not set(wanted) <= set(present):
        return X
    return X.select(wanted) if _is(X, "pyarrow", "Table") else X[wanted]


def header(X: Any) -> Any:
    """A frame from which scikit-learn can read the names of X's features, or None for an array."""
    if _is(X, "dask.dataframe", "DataFrame"):
        return sys.modules["dask.dataframe"].utils.make_meta(X)
    if not _is_frame(X) or _is_plain_pandas(X):
        return X if _is_frame(X) else None
    frame, names = _wrapped(X), []
    for name, dtype in frame.schema.items():
        names += [name] if dtype.is_numeric() else feature_names(name, _values(frame[name][:1], ""))
    if _SKLEARN < (1, 9):
        # These releases ask for the interchange protocol, which polars 2 has dropped.
        interchange = SimpleNamespace(column_names=lambda: names)
        return SimpleNamespace(shape=(0, len(names)), __dataframe__=lambda: interchange)
    if names == frame.columns:
        return X
    empty = dict.fromkeys(names, np.empty(0))
    return sys.modules["narwhals"].from_dict(empty, backend=frame.implementation).to_native()


def column_names(X: Any) -> list[Any]:
    """The names of a frame's columns. An array has none."""
    if _is(X, "pandas", "DataFrame") or _is(X, "dask.dataframe", "DataFrame"):
        return list(X.columns)
    return _wrapped(X).columns if _is_frame(X) else []


def as_rows(X: Any, name: str) -> Array:
    """X as a kind that estimators compute on. Lists and the like are left to `check_array`."""
    if _holds_vectors(X):
        return _values(np.asarray(X), name)
    X = collected(X)
    if _is(X, "dask.dataframe", "DataFrame"):
        return _dask_frame_values(X, name)
    if _is(X, "dask.dataframe", "Series"):
        return X.to_dask_array()
    if _is_frame(X):
        return X if _is_plain_pandas(X) else frame_values(X, name)
    if _is_stored(X) and len(X.shape) == 2:
        return StoredRows(X, (X.chunks or (1,))[0])
    return array_values(X, name)


def as_labels(y: Any, name: str = "y") -> Any:
    """Labels of any kind on the host, with None for those that a series marks as missing."""
    y = collected(y.compute() if is_dask(y) else y)
    if _is(y, "pyarrow", "Array"):
        y = sys.modules["pyarrow"].chunked_array([y])
    if _is(y, "pandas", "Index") or _is(y, "pandas.api.extensions", "ExtensionArray"):
        y = sys.modules["pandas"].Series(y)
    if _is_frame(y) and y.shape[1] == 1:
        return _series_values(_wrapped(y)[:, 0])[:, None]
    if _is_series(y):
        return _series_values(_wrapped(y))
    if _is_stored(y):
        return y[...]
    return to_host(y) if on_device(y) else array_values(y, name)


def lazy_labels(y: Any) -> Any:
    """A Dask array of the labels in a Dask array, series or frame."""
    return y if _is(y, "dask.array", "Array") else y.to_dask_array()


def frame_values(X: Any, name: str) -> np.ndarray:
    """A frame's columns as one matrix. An error names the column that holds no numbers."""
    columns = [_values(c, f"column {c.name!r} of {name}") for c in _wrapped(X).iter_columns()]
    return side_by_side(columns) if columns else np.empty((len(X), 0))


def _values(column: Any, where: str) -> np.ndarray:
    """The `column_values` of a narwhals series or of a NumPy vector."""
    if not isinstance(column, np.ndarray) and column.null_count():
        row = column.is_null().to_numpy().argmax()
        raise ValueError(
            f"{where} has a missing value (null or NaN) at index {row}: drop or impute it"
        )
    cells = np.asarray(column)
    return column_values(
        cells,
        lambda row: ValueError(
            f"{where} must hold real numbers, or equally long vectors of them, and has "
            f"{str(cells[row])[:40]!r} at index {row}: correct it, or leave the column out"
        ),
    )


def _holds_vectors(x: Any) -> bool:
    """Whether `x` is one column, of any library, whose cells are vectors."""
    one_axis = (
        _is(x, "pandas", "Series")
        or _is(x, "polars", "Series")
        or _is(x, "pyarrow", "Array", "ChunkedArray")
        or (isinstance(x, np.ndarray) and x.ndim == 1)
    )
    return one_axis and any(map(is_vector, np.asarray(getattr(x, "iloc", x)[:1])))


def _series_values(series: Any) -> np.ndarray:
    if series.null_count():
        return np.where(series.is_null().to_numpy(), np.array(None), 0)
    values = series.to_numpy()
    return values.astype(object) if values.dtype.kind == "U" else values


def _is_plain_pandas(X: Any) -> bool:
    """Whether `check_array` takes X with no copy, or keeps it sparse."""
    if not _is(X, "pandas", "DataFrame"):
        return False
    types = set(X.dtypes)
    if all(_is(dtype, "pandas", "SparseDtype") for dtype in types):
        return True
    return all(isinstance(dtype, np.dtype) and dtype.kind in "iuf" for dtype in types)


def _dask_frame_values(X: Any, name: str) -> Array:
    dask = sys.modules["dask"]
    like = frame_values(header(X), name)
    parts = (dask.delayed(_partition_values)(part, name, like.dtype) for part in X.to_delayed())
    shape = (np.nan, like.shape[1])
    return dask.array.concatenate([dask.array.from_delayed(p, shape, meta=like) for p in parts])


def _partition_values(part: Any, name: str, dtype: np.dtype) -> np.ndarray:
    values = frame_values(part, f"a partition of {name}")
    if values.shape[1] != part.shape[1]:
        raise ValueError(f"{name} is a Dask frame with a column of vectors: pass a Dask array")
    return values.astype(dtype, copy=False)


def _is_stored(x: object) -> bool:
    return _is(x, "h5py", "Dataset") or _is(x, "zarr", "Array")


def array_values(x: Any, name: str = "X") -> Any:
    """A tensor, or a JAX or masked array, on the host and in a type that NumPy computes in."""
    if _is(x, "torch", "Tensor"):
        return _tensor_values(x)
    if _is(x, "jax", "Array"):
        x = np.asarray(x)
    if isinstance(x, np.ma.MaskedArray):
        if np.ma.is_masked(x):
            raise ValueError(f"{name} has masked entries, which are missing: drop or fill them")
        x = x.data
    # bfloat16 and the 8-bit floats, as ml_dtypes adds them to NumPy.
    if isinstance(x, np.ndarray) and x.dtype.type.__module__ == "ml_dtypes":
        return x.astype(np.float32)
    return x


def _tensor_values(x: Any) -> Array:
    torch = sys.modules["torch"]
    x = x.detach().cpu()
    if x.is_floating_point() and x.dtype not in (torch.float16, torch.float32, torch.float64):
        x = x.float()
    if x.layout == torch.strided:
        return to_host(x)
    entries = x.to_sparse_coo().coalesce()
    return sparse.coo_array((to_host(entries.values()), to_host(entries.indices())), x.shape)
