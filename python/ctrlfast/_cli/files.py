"""Arrays in the files that users hold: .npy, .npz, .mat and IDX."""

import contextlib
import os
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import scipy.io
from scipy import sparse

from ctrlfast._archive import atomic_write
from ctrlfast._arrays import Array
from ctrlfast._extras import require
from ctrlfast._idx import read_idx

CONTAINERS = (".npz", ".mat")
OUTPUT_TYPES = (".npy", *CONTAINERS)

_IDX_NAME = re.compile(r"[-._](idx\d?|ubyte)\b")


def split_source(source: str) -> tuple[Path, str | None]:
    """The file and the array's name in `FILE` or `FILE:NAME`."""
    match = re.fullmatch(r"(.*\.(?:npz|mat)):([^/\\]+)", source, flags=re.IGNORECASE)
    return (Path(match[1]), match[2]) if match else (Path(source), None)


def read_rows(source: str, transpose: bool, name: str = "X") -> tuple[Array, tuple[int, ...]]:
    """A matrix of one row per sample, and the shape that a sample had in the file."""
    path, chosen = split_source(source)
    X = _read(path, chosen, name)
    if X.dtype.kind not in "biuf":
        raise ValueError(f"{source} must hold real numbers, not {X.dtype}")
    if X.ndim < 2 or 0 in X.shape:
        raise ValueError(f"{source} must hold one row per sample, and has shape {X.shape}")
    if transpose:
        X = X.T if X.ndim == 2 else np.moveaxis(X, -1, 0)
    if X.ndim == 2:
        return X, X.shape[1:]
    if _is_idx(path) and X.dtype == np.uint8:
        X = X / np.float32(255)  # as datasets.load_mnist does
    return X.reshape(len(X), -1), X[0].squeeze().shape


def read_labels(source: str, rows: Array) -> np.ndarray:
    """One label for each of the rows, from a vector, a row or a column."""
    y = _read(*split_source(source), "y")
    if sparse.issparse(y) or y.size != max(y.shape, default=0):
        raise ValueError(f"{source} must hold a vector of labels, and has shape {y.shape}")
    y = np.ravel(y)
    if len(y) != rows.shape[0]:
        hint = ". The samples may be on the other axis: see --transpose"
        raise ValueError(
            f"the data has {rows.shape[0]} rows, and {source} has {len(y)} labels"
            + (hint if len(y) == rows.shape[1] else "")
        )
    if y.dtype == object:  # a MATLAB cell array
        if any(np.size(cell) != 1 for cell in y):
            raise ValueError(f"each cell of {source} must hold one string or one number")
        y = np.array([np.ravel(cell)[0] for cell in y])
    if y.dtype.kind in "SU":
        # MATLAB pads the rows of a character matrix with blanks.
        return np.strings.rstrip(np.strings.decode(y) if y.dtype.kind == "S" else y, " ")
    if y.dtype.kind == "f":
        whole = (abs(y) < 2.0**63) & (y == np.round(y))
        if not whole.all():
            row = int(whole.argmin())
            raise ValueError(
                f"{source} has the label {y[row]} at index {row}: use whole numbers or strings"
            )
        return y.astype(np.int64)
    return y


def holds_labels(path: Path) -> bool:
    return path.suffix.lower() in CONTAINERS and any(_member(path, y) is not None for y in "yY")


def to_gpu(X: Array) -> Array:
    if sparse.issparse(X):
        raise ValueError("--gpu takes dense data only")
    return require("cupy", "cupy", "--gpu").asarray(X)


def check_output(path: Path, *sources: str | Path | None) -> None:
    """Fail before the work is done if `path` cannot be written, or is one of the inputs."""
    inputs = [split_source(os.fspath(source))[0] for source in sources if source is not None]
    if path.exists() and any(other.exists() and path.samefile(other) for other in inputs):
        raise ValueError(f"--out {path} is also an input: name another file")
    if path.is_dir():
        raise ValueError(f"--out {path} is a folder: name a file")
    _probe(path.parent, path)


def check_folder(folder: Path) -> None:
    """Fail before the work is done if `folder` cannot be made or written to."""
    _probe(next(path for path in (folder, *folder.parents) if path.exists()), folder)


def _probe(folder: Path, path: Path) -> None:
    try:
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise OSError(f"cannot write {path}: {error.strerror}") from error


def write_array(path: Path, name: str, array: np.ndarray) -> None:
    if array.dtype == object:
        array = np.array(array.tolist())  # labels, which would otherwise need pickle
    with atomic_write(path) as file:
        match path.suffix.lower():
            case ".npy":
                np.save(file, array)
            case ".npz":
                np.savez(file, **{name: array})  # type: ignore[arg-type]
            case _:
                if array.nbytes >= 2**31:
                    raise ValueError("a .mat file holds at most 2 GB per array: write a .npy file")
                # As objects, strings become a cell array and not a padded character matrix.
                cells = array.astype(object) if array.dtype.kind == "U" else array
                scipy.io.savemat(file, {name: cells}, oned_as="column")


def _is_idx(path: Path) -> bool:
    return path.suffix.lower() not in OUTPUT_TYPES and bool(_IDX_NAME.search(path.name))


def _read(path: Path, chosen: str | None, usual: str) -> Any:
    """The array named `chosen`; without a name, the file's `usual` or only array."""
    path.stat()
    suffix = path.suffix.lower()
    if _is_idx(path):
        return read_idx(path)
    if suffix == ".npy":
        with _reading(path):
            return np.lib.format.open_memmap(path, mode="r")
    if suffix not in CONTAINERS:
        raise ValueError(
            f"cannot read {path}: name a .npy, .npz or .mat file, or an IDX file such as "
            "train-images-idx3-ubyte.gz"
        )
    for name in [chosen] if chosen else [usual, usual.swapcase()]:
        if (array := _member(path, name)) is not None:
            return array
    with _reading(path):
        if suffix == ".mat":
            arrays = scipy.io.loadmat(path, spmatrix=False)
            names = [name for name in arrays if not name.startswith("__")]
        else:
            with path.open("rb") as file:
                names = np.lib.npyio.NpzFile(file).files
            if chosen is None and {"format", "shape", "data"}.issubset(names):
                return sparse.load_npz(path)
    if chosen is None and len(names) == 1:
        return _member(path, names[0])
    raise ValueError(
        f"{path} has no array named {chosen or usual}. It holds {', '.join(names) or 'nothing'}: "
        f"name the {'labels' if usual == 'y' else 'data'} as {path}:NAME"
    )


def _member(path: Path, name: str) -> Any:
    """One array of a .npz or .mat file, or None if it has none of that name."""
    with _reading(path), path.open("rb") as file:
        if path.suffix.lower() == ".npz":
            archive = np.lib.npyio.NpzFile(file)
            return np.asarray(archive[name]) if name in archive.files else None
        array = scipy.io.loadmat(file, variable_names=[name], spmatrix=False).get(name)
    if isinstance(array, np.ndarray) and array.dtype.names:
        raise ValueError(f"{path}:{name} is a MATLAB struct or object: save it as a plain array")
    return array if sparse.issparse(array) or array is None else np.asarray(array)


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (MemoryError, PermissionError, IsADirectoryError):
        raise
    except Exception as error:  # each reader fails in its own ways on a damaged file
        if "v7.3" in str(error):
            advice = "it is a MATLAB v7.3 file. Save it again with save(..., '-v7')"
        elif "object" in str(error).lower() and path.suffix.lower() != ".mat":
            advice = "it holds pickled objects. Save it again after .astype(str) or .astype(float)"
        else:
            advice = f"it is damaged, or is not a {path.suffix} file ({error})"
        raise ValueError(f"cannot read {path}: {advice}") from error
