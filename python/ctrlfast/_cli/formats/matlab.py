"""MATLAB files as trees of arrays. Versions up to 7 are SciPy's work, and 7.3 is HDF5."""

from pathlib import Path
from typing import Any

import numpy as np
import scipy.io
from scipy import sparse

from ctrlfast._cli.formats import Refusal, lazy, library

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


def open_mat(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        if scipy.io.matlab.matfile_version(file)[0] == 2:
            return _from_hdf5(library("h5py", path).File(path))
        names = [name for name, _, _ in scipy.io.whosmat(file) if not name.startswith("__")]

    def load(name: str) -> Any:
        return _from_scipy(scipy.io.loadmat(path, variable_names=[name], spmatrix=False)[name])

    return lazy(names, load)


def _from_scipy(value: Any) -> Any:
    if isinstance(value, scipy.io.matlab.MatlabOpaque):
        raise Refusal(_OPAQUE)
    if value is None:  # a struct with no fields
        return {}
    if sparse.issparse(value):
        return value
    if value.dtype.names and value.size == 1:
        return lazy(value.dtype.names, lambda name: _from_scipy(value.flat[0][name]))
    if value.dtype.names or value.dtype == object:  # several structs, or cells
        return _cells([_from_scipy(cell) for cell in value.ravel("F")], value.shape)
    return value


def _from_hdf5(node: Any) -> Any:
    if "MATLAB_object_decode" in node.attrs:
        raise Refusal(_OPAQUE)
    if "MATLAB_sparse" in node.attrs:
        values, rows = (node.get(key, np.zeros(0))[...] for key in ("data", "ir"))
        shape = (int(node.attrs["MATLAB_sparse"]), len(node["jc"]) - 1)
        return sparse.csc_array((values, rows.astype(int), node["jc"][...].astype(int)), shape)
    if hasattr(node, "keys"):
        return lazy((key for key in node if key[0] != "#"), lambda key: _from_hdf5(node[key]))
    if node.attrs.get("MATLAB_empty"):
        return np.empty(0)
    if node.dtype == object:
        return _cells([_from_hdf5(node.file[cell]) for cell in node[...].flat], node.shape[::-1])
    if node.attrs.get("MATLAB_class") in (b"char", "char"):
        return np.array([row.astype("<u2").tobytes().decode("utf-16-le") for row in node[...].T])
    return Reversed(node)


def _cells(cells: list[Any], shape: tuple[int, ...]) -> Any:
    """One array if each cell is a string or a number, else the cells by their numbers."""
    if any(isinstance(cell, dict) or np.prod(cell.shape) > 1 for cell in cells):
        return lazy(range(1, len(cells) + 1), lambda number: cells[number - 1])
    values = [cell[()].item() if np.prod(cell.shape) else "" for cell in cells]
    return np.array(values).reshape(shape, order="F")
