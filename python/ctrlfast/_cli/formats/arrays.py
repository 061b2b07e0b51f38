"""Files of arrays. One that can hold several is a tree, as `lazy` makes it."""

import itertools
import math
import pickle
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from scipy import sparse

from ctrlfast._arrays import Array
from ctrlfast._cli.formats import Refusal, held_if_small, lazy, library, listed, reading
from ctrlfast._cli.formats.matlab import open_mat
from ctrlfast._data.idx import read_idx
from ctrlfast._data.kinds import array_values
from ctrlfast._data.stored import StoredRows
from ctrlfast._util.extras import require

_IDX_NAME = re.compile(r"[-._](idx\d?|ubyte)\b")
_HDF5 = (".h5", ".hdf5", ".hdf", ".h5ad")
_SPARSE = ("data", "indices", "indptr")
_MOST_LISTED = 200
# HDF5 groups and pickled dicts can contain themselves.
_DEEPEST = 6


def _open_npz(path: Path) -> Any:
    archive = np.lib.npyio.NpzFile(path)  # type: ignore[arg-type]
    names = set(archive.files)
    if names >= {"format", "shape", "data"} and names & {"indices", "row", "coords", "offsets"}:
        return sparse.load_npz(path)
    return lazy(archive.files, lambda name: np.asarray(archive[name]))


def _from_hdf5(node: Any) -> Any:
    """A data set or a tree, or the array that a group stands for in AnnData's or 10x's files."""
    if not hasattr(node, "keys"):
        return node
    shape = node.attrs.get("shape", node.attrs.get("h5sparse_shape", node.get("shape")))
    if shape is not None and all(key in node for key in _SPARSE):
        layout = node.attrs.get("encoding-type", node.attrs.get("h5sparse_format"))
        if layout is None and shape[0] == shape[1]:
            raise Refusal(f"{node.name} is sparse and square, and does not say if it is CSR or CSC")
        by_rows = "csr" in str(layout) if layout else len(node["indptr"]) == shape[0] + 1
        parts = tuple(node[key][...] for key in _SPARSE)
        return (sparse.csr_array if by_rows else sparse.csc_array)(parts, tuple(shape[:]))
    if node.attrs.get("encoding-type") == "categorical":
        categories = np.array([*_from_hdf5(node["categories"])[...], None], object)
        return categories[node["codes"]]  # the code -1 marks a missing value
    if str(node.attrs.get("encoding-type")).startswith("nullable"):
        return np.where(node["mask"], np.array(None), node["values"])
    return lazy(node, lambda name: _from_hdf5(node[name]))


def _open_safetensors(path: Path) -> Any:
    library("ml_dtypes", path)  # gives NumPy its bfloat16
    file = library("safetensors", path).safe_open(path, "numpy")

    def load(name: str) -> np.ndarray:
        if re.match(r"F[468](_|$)", kind := file.get_slice(name).get_dtype()):
            raise Refusal(f"{name} has the unsupported type {kind}: save it in 16 bits or more")
        return array_values(file.get_tensor(name))

    return lazy(file.keys(), load)


def _open_torch(path: Path) -> Any:
    torch = require("torch", "torch", str(path))
    try:
        return _from_torch(torch.load(path, map_location="cpu", weights_only=True))
    except (pickle.UnpicklingError, RuntimeError) as error:
        if not (found := re.search(r"(?<=GLOBAL )\S+|TorchScript|Unsupported operand", str(error))):
            raise
        raise Refusal(
            f"it holds more than weights ({found[0]}), and loading that would run code. Save "
            "tensors alone, or in a dict, list or tuple, with the default pickle protocol"
        ) from error


def _from_torch(value: Any) -> Any:
    if isinstance(value, list | tuple) and not all(map(np.isscalar, value)):
        value = dict(enumerate(value))
    if isinstance(value, Mapping):
        return lazy(value, lambda key: _from_torch(value[key]))
    array = array_values(value)
    return array if sparse.issparse(array) else np.asarray(array)


OPENERS: dict[str, Callable[[Path], Any]] = {
    ".npy": lambda path: np.lib.format.open_memmap(path, mode="r"),
    ".npz": _open_npz,
    ".mat": open_mat,
    **dict.fromkeys(_HDF5, lambda path: _from_hdf5(library("h5py", path).File(path))),
    ".safetensors": _open_safetensors,
    **dict.fromkeys((".pt", ".pth"), _open_torch),
}


def is_idx(path: Path) -> bool:
    return path.suffix.lower() not in OPENERS and bool(_IDX_NAME.search(path.name))


class ArrayFile:
    """The arrays in a file, by name. One that has no name goes by the empty string."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with reading(path, opening=not is_idx(path)):
            tree = read_idx(path) if is_idx(path) else OPENERS[path.suffix.lower()](path)
        self._tree = tree if isinstance(tree, dict) else {"": lambda: tree}

    def find(self, *names: str) -> Any:
        """The array at the first of `names`, or None. Dots or slashes join a name's parts."""
        with reading(self.path):
            nodes = (_descend(self._tree, name) for name in names)
            return next((node for node in nodes if hasattr(node, "shape")), None)

    def get(self, name: str | None, usual: str, role: str) -> Any:
        """The array `name`. With no name, `usual` in either case, or else the only array."""
        if (array := self.find(name) if name else self.find(usual, usual.swapcase())) is not None:
            return array
        if len(held := self.listing()) == 1 and name is None:
            return held.popitem()[1]
        sizes = ["x".join(map(str, array.shape)) or "1" for array in held.values()]
        raise ValueError(
            f"{self.path} has no array named {name or usual}. It holds {listed(list(held))} "
            f"(sizes {listed(sizes)}): name the {role} as {self.path}:NAME"
        )

    def listing(self) -> dict[str, Any]:
        """The first arrays that can be read. If there is none, the error says why."""
        errors: list[Exception] = []
        if found := dict(itertools.islice(_leaves(self._tree, (), errors), _MOST_LISTED)):
            return found
        with reading(self.path):
            raise errors[0] if errors else Refusal("it holds no arrays")


def _descend(node: Any, name: str) -> Any:
    if not isinstance(node, dict):
        return None
    if name in node:
        return node[name]()
    for joint in re.finditer(r"[./]", name):
        head, rest = name[: joint.start()], name[joint.end() :]
        if head in node and (found := _descend(node[head](), rest)) is not None:
            return found
    return _descend(node, name[1:]) if name.startswith("/") else None


def _leaves(node: Any, names: tuple[str, ...], errors: list) -> Iterator[tuple[str, Any]]:
    if getattr(node, "shape", None) is not None:
        yield ".".join(names), node
    elif isinstance(node, dict) and len(names) <= _DEEPEST:
        for name, load in node.items():
            try:
                yield from _leaves(load(), (*names, name), errors)
            except Exception as error:  # the other arrays are still of use
                errors.append(error)


def sample_rows(array: Any, axis: int, path: Path) -> Array:
    """The samples along `axis`, each flattened to a row. What is large stays on disk."""
    if sparse.issparse(array):
        if array.format in ("csr", "csc"):
            with reading(path, opening=True):
                array.check_format()  # SciPy would follow an index that is out of bounds
        return array.T if axis else array
    if is_idx(path) and array.ndim > 2 and array.dtype == np.uint8:
        array = array / np.float32(255)  # as datasets.load_mnist does
    if isinstance(array, np.ndarray):
        moved = np.moveaxis(array, axis, 0)
        if array.ndim == 2 or moved.flags.c_contiguous or not isinstance(array, np.memmap):
            return moved.reshape(len(moved), -1)

    def read(rows: slice) -> np.ndarray:
        index = tuple(rows if i == axis else slice(None) for i in range(len(array.shape)))
        with reading(path):
            samples = np.moveaxis(array[index], axis, 0)
        return samples.reshape(len(samples), -1)

    n_rows, chunks = array.shape[axis], getattr(array, "chunks", None)
    shape = n_rows, math.prod(array.shape) // n_rows
    return held_if_small(StoredRows(read, shape, array.dtype, chunks[axis] if chunks else 1))
