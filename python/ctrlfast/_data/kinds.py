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
from ctrlfast._data import vectors
from ctrlfast._data.stored import StoredRows

_SKLEARN = tuple(map(int, re.findall(r"\d+", sklearn.__version__)[:2]))
_FRAMES = ("pandas.DataFrame", "polars.DataFrame", "pyarrow.Table")
_SERIES = ("pandas.Series", "polars.Series", "pyarrow.ChunkedArray")
_STORES = ("h5py.Dataset", "zarr.Array")


def _is(x: object, *classes: str) -> bool:
    """`isinstance`, for classes given by name. A library that is not imported has no instances."""
    paths = (name.rpartition(".") for name in classes)
    return any(isinstance(x, getattr(sys.modules.get(path), name, ())) for path, _, name in paths)


def _wrapped(x: Any) -> Any:
    """A frame or series of any library, behind narwhals' one interface."""
    import narwhals.stable.v2 as nw

    return nw.from_native(x, eager_only=True, allow_series=True)


def is_dask(x: object) -> bool:
    """Whether `x` is a Dask array, frame or series."""
    return _is(x, "dask.array.Array", "dask.dataframe.DataFrame", "dask.dataframe.Series")


def is_missing(label: object) -> bool:
    """Whether `label` is None, NaN or pandas' NA."""
    return label is None or _is(label, "pandas.api.typing.NAType") or bool(label != label)


def collected(x: Any) -> Any:
    """`x`, or the one of `_FRAMES` and `_SERIES` that it stands for."""
    if _is(x, "pyarrow.RecordBatch"):
        return sys.modules["pyarrow"].table(x)
    if _is(x, "pyarrow.Array"):
        return sys.modules["pyarrow"].chunked_array([x])
    if _is(x, "pandas.Index", "pandas.api.extensions.ExtensionArray"):
        return sys.modules["pandas"].Series(x)
    return x.collect() if _is(x, "polars.LazyFrame") else x


def columns_for(model: Any, X: Any) -> Any:
    """X, or the columns that `model` takes of it, if it was fitted on a column of vectors.

    For a model that is not fitted yet, pass None. A named series of vectors becomes a frame.
    """
    X, features = collected(X), list(getattr(model, "feature_names_in_", ()))
    if _holds_vectors(X) and isinstance(name := getattr(X, "name", None), str) and name:
        known = model is None or vectors.source_columns(features, ()) == [name]
        return X.to_frame() if known else X
    wanted = vectors.source_columns(features, present := column_names(X))
    if wanted == features or not set(wanted) <= set(present):
        return X
    return X.select(wanted) if _is(X, "pyarrow.Table") else X[wanted]


def header(X: Any) -> Any:
    """A frame from which scikit-learn can read the names of X's features, or None for an array."""
    if _is(X, "dask.dataframe.DataFrame"):
        return sys.modules["dask.dataframe"].utils.make_meta(X)
    if not _is(X, *_FRAMES) or _is_plain_pandas(X):
        return X if _is(X, *_FRAMES) else None
    frame, names = _wrapped(X), []
    for name, dtype in frame.schema.items():
        first = np.zeros(1) if dtype.is_numeric() else _values(frame[name][:1], "")
        names += vectors.feature_names(name, first)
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
    if not _is(X, *_FRAMES, "dask.dataframe.DataFrame"):
        return []
    return X.column_names if _is(X, "pyarrow.Table") else list(X.columns)


def as_rows(X: Any, name: str) -> Array:
    """X as a kind that estimators compute on. Lists and the like are left to `check_array`."""
    if _holds_vectors(X := collected(X)):
        return _values(np.asarray(X), name)
    if _is(X, "dask.dataframe.DataFrame"):
        like = _frame_values(header(X), name)
        return X.map_partitions(_partition_values, name, like.dtype, meta=like)
    if _is(X, *_FRAMES):
        return X if _is_plain_pandas(X) else _frame_values(X, name)
    if _is(X, *_STORES) and len(X.shape) == 2:
        return StoredRows(X.__getitem__, X.shape, X.dtype, (X.chunks or (1,))[0])
    return dask_array(X) if is_dask(X) else array_values(X, name)


def as_labels(y: Any, name: str = "y") -> Any:
    """Labels of any kind on the host, with None for those that a series marks as missing."""
    y = collected(y.compute() if is_dask(y) else y)
    if _is(y, *_FRAMES) and y.shape[1] == 1:
        return as_labels(_wrapped(y)[:, 0].to_native())[:, None]
    if _is(y, *_SERIES):
        if (series := _wrapped(y)).null_count():
            return np.where(series.is_null().to_numpy(), np.array(None), 0)
        values = series.to_numpy()
        return values.astype(object) if values.dtype.kind == "U" else values
    if _is(y, *_STORES):
        return y[...]
    return to_host(y) if on_device(y) else array_values(y, name)


def dask_array(x: Any) -> Any:
    """The values of a Dask array, series or frame, as a Dask array."""
    return x if _is(x, "dask.array.Array") else x.to_dask_array()


def _frame_values(X: Any, name: str) -> np.ndarray:
    """A frame's columns as one matrix. An error names the column that holds no numbers."""
    columns = [_values(c, f"column {c.name!r} of {name}") for c in _wrapped(X).iter_columns()]
    return vectors.side_by_side(columns) if columns else np.empty((len(X), 0))


def _partition_values(part: Any, name: str, dtype: np.dtype) -> np.ndarray:
    values = _frame_values(part, f"a partition of {name}")
    if values.shape[1] != part.shape[1]:
        raise ValueError(f"{name} is a Dask frame with a column of vectors: pass a Dask array")
    return values.astype(dtype, copy=False)


def _values(column: Any, where: str) -> np.ndarray:
    """The `column_values` of a narwhals series or of a NumPy vector."""
    if not isinstance(column, np.ndarray) and column.null_count():
        row = column.is_null().to_numpy().argmax()
        raise ValueError(
            f"{where} has a missing value (null or NaN) at index {row}: drop or impute it"
        )
    cells = np.asarray(column)
    return vectors.column_values(
        cells,
        lambda row: ValueError(
            f"{where} must hold real numbers, or equally long vectors of them, and has "
            f"{str(cells[row])[:40]!r} at index {row}: correct it, or leave the column out"
        ),
    )


def _holds_vectors(x: Any) -> bool:
    """Whether `x` is one column, of any library, whose cells are vectors."""
    one_axis = x.ndim == 1 if isinstance(x, np.ndarray) else _is(x, *_SERIES)
    return one_axis and any(map(vectors.is_vector, np.asarray(getattr(x, "iloc", x)[:1])))


def _is_plain_pandas(X: Any) -> bool:
    """Whether `check_array` takes X with no copy, or keeps it sparse."""
    if not _is(X, "pandas.DataFrame"):
        return False
    types = set(X.dtypes)
    numeric = all(isinstance(dtype, np.dtype) and dtype.kind in "iuf" for dtype in types)
    return numeric or all(_is(dtype, "pandas.SparseDtype") for dtype in types)


def array_values(x: Any, name: str = "X") -> Any:
    """A tensor, or a JAX or masked array, on the host and in a type that NumPy computes in."""
    if _is(x, "torch.Tensor"):
        return _tensor_values(x)
    if np.ma.isMaskedArray(x) and np.ma.is_masked(x):
        raise ValueError(f"{name} has masked entries, which are missing: drop or fill them")
    if _is(x, "jax.Array", "numpy.ma.MaskedArray"):
        x = np.asarray(x)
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
