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


def header(X: Any) -> Any:
    """A frame from which scikit-learn can read X's column names, or None if X is no frame."""
    if _is(X, "dask.dataframe", "DataFrame"):
        return sys.modules["dask.dataframe"].utils.make_meta(X)
    if not _is_frame(X):
        return None
    if _is(X, "pandas", "DataFrame") or _SKLEARN >= (1, 9):
        return X
    # Earlier releases ask for the interchange protocol, which polars 2 has dropped.
    interchange = SimpleNamespace(column_names=lambda: column_names(X))
    return SimpleNamespace(shape=X.shape, __dataframe__=lambda: interchange)


def column_names(X: Any) -> list[Any]:
    """The names of a frame's columns. An array has none."""
    if _is(X, "pandas", "DataFrame") or _is(X, "dask.dataframe", "DataFrame"):
        return list(X.columns)
    return _wrapped(X).columns if _is_frame(X) else []


def as_rows(X: Any, name: str) -> Array:
    """X as a kind that estimators compute on. Lists and the like are left to `check_array`."""
    if type(X) is np.ndarray and X.dtype.kind != "V":
        return X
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


def frame_values(X: Any, name: str, first_row: int = 0) -> np.ndarray:
    """A frame's columns as one matrix. An error names the column that holds no numbers."""
    frame = _wrapped(X)
    columns = [_numbers(column, name, first_row) for column in frame.iter_columns()]
    return np.stack(columns).T if columns else np.empty((len(frame), 0))


def _numbers(column: Any, name: str, first_row: int) -> np.ndarray:
    where = f"column {column.name!r} of {name}"
    if column.null_count():
        row = first_row + int(column.is_null().to_numpy().argmax())
        raise ValueError(
            f"{where} has a missing value (null or NaN) at index {row}: drop or impute it"
        )
    if column.dtype.is_temporal() or column.dtype.is_nested():
        raise ValueError(f"{where} must hold real numbers, not {column.dtype}: leave it out")
    values = column.to_numpy()
    if values.dtype.kind in "biufc":
        return values
    try:
        return values.astype(object).astype(np.float64)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{where} must hold real numbers ({error}): leave it out") from error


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
    return frame_values(part, f"a partition of {name}").astype(dtype, copy=False)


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
