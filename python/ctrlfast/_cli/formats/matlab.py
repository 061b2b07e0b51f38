"""MATLAB files as trees of arrays. Versions up to 7 are SciPy's work, and 7.3 is HDF5."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import scipy.io
from scipy import sparse

from ctrlfast._cli.formats import Lazy, Refusal, library

_OPAQUE = (
    "MATLAB's string, categorical and table types cannot be read: save the variable again "
    "after cellstr() or table2array()"
)


class Reversed:
    """A MATLAB array in HDF5, where its axes lie in reverse order."""

    def __init__(self, stored: Any) -> None:
        self.stored, self.shape, self.dtype = stored, stored.shape[::-1], stored.dtype
        self.chunks = stored.chunks and stored.chunks[::-1]

    def __getitem__(self, tile: tuple[slice, ...]) -> np.ndarray:
        return self.stored[tile[::-1]].T

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.stored[...].T, dtype)


def open_mat(path: Path) -> Mapping[str, Any]:
    with path.open("rb") as file:
        if scipy.io.matlab.matfile_version(file)[0] == 2:
            return _from_hdf5(library("h5py", path).File(path))
        names = [name for name, _, _ in scipy.io.whosmat(file) if not name.startswith("__")]

    def load(name: str) -> Any:
        return _from_scipy(scipy.io.loadmat(path, variable_names=[name], spmatrix=False)[name])

    return Lazy(names, load)


def _from_scipy(value: Any) -> Any:
    if isinstance(value, scipy.io.matlab.MatlabOpaque):
        raise Refusal(_OPAQUE)
    if value is None:  # a struct with no fields
        return {}
    if sparse.issparse(value):
        return value
    if value.dtype.names:
        records = [_fields(record) for record in value.ravel("F")]
        return records[0] if len(records) == 1 else _numbered(records)
    if value.dtype == object:
        return _cells([_from_scipy(cell) for cell in value.ravel("F")], value.shape)
    return value


def _fields(record: Any) -> Lazy:
    return Lazy(record.dtype.names, lambda name: _from_scipy(record[name]))


def _from_hdf5(node: Any) -> Any:
    kind = node.attrs.get("MATLAB_class")
    if "MATLAB_object_decode" in node.attrs:
        raise Refusal(_OPAQUE)
    if "MATLAB_sparse" in node.attrs:
        starts = node["jc"][...].astype(np.int64)
        values, rows = (node[key][...] if key in node else np.zeros(0) for key in ("data", "ir"))
        shape = (int(node.attrs["MATLAB_sparse"]), len(starts) - 1)
        matrix = sparse.csc_array((values, rows.astype(np.int64), starts), shape)
        matrix.check_format()
        return matrix
    if isinstance(node, Mapping):
        names = (name for name in node if not name.startswith("#"))
        return Lazy(names, lambda name: _from_hdf5(node[name]))
    if node.attrs.get("MATLAB_empty"):
        return np.empty(0)
    if node.dtype == object:
        return _cells([_from_hdf5(node.file[cell]) for cell in node[...].flat], node.shape[::-1])
    if kind in (b"char", "char"):
        return np.array([row.astype("<u2").tobytes().decode("utf-16-le") for row in node[...].T])
    return Reversed(node)


def _cells(cells: list[Any], shape: tuple[int, ...]) -> Any:
    """One array if each cell is a string or a number, else the cells by their numbers."""
    if any(isinstance(cell, Mapping) or np.prod(cell.shape) > 1 for cell in cells):
        return _numbered(cells)
    values = [np.asarray(cell).item() if np.prod(cell.shape) else "" for cell in cells]
    return np.array(values).reshape(shape, order="F")


def _numbered(values: list[Any]) -> dict[str, Any]:
    return {str(number): value for number, value in enumerate(values, 1)}
