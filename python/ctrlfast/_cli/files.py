"""The files that commands write, and the checks that come before the work."""

import argparse
import os
import re
import tempfile
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import scipy.io
from scipy import sparse

from ctrlfast._arrays import Array
from ctrlfast._cli.formats import as_spreadsheet_text, library
from ctrlfast._cli.inputs import split_source
from ctrlfast._util.atomic import atomic_write
from ctrlfast._util.extras import require

_ARRAYS = (".npy", ".npz", ".mat")
_NEGATIVE = re.compile(r"-\d+(\.\d+)?([eE][-+]?\d+)?")
_TABLES = (".csv", ".tsv", ".parquet")


def to_gpu(X: Array) -> Array:
    if sparse.issparse(X):
        raise ValueError("--gpu takes dense data only")
    return require("cupy", "cupy", "--gpu").asarray(np.asarray(X))


def check_array_output(args: argparse.Namespace, *sources: Path) -> None:
    """`check_output`, for the file that `write_array` will write."""
    path, allowed = args.out, _TABLES if args.keep else _ARRAYS + _TABLES
    if path.suffix.lower() not in allowed:
        option = "with --keep, --out" if args.keep else "--out"
        raise ValueError(f"{option} must end in one of {', '.join(allowed)}, not {path}")
    if path.suffix.lower() in _TABLES:
        library("pyarrow", path)
    check_output(path, args.data, *sources)


def check_output(path: Path, *sources: str | Path | None) -> None:
    """Fail before the work is done if `path` cannot be written, or is one of the inputs."""
    inputs = [split_source(os.fspath(source))[0] for source in sources if source is not None]
    if path.exists() and any(other.exists() and path.samefile(other) for other in inputs):
        raise ValueError(f"the output {path} is also an input: name another file")
    if path.is_dir():
        raise ValueError(f"the output {path} is a folder: name a file")
    _probe(path.parent, path)


def check_folder(folder: Path) -> None:
    """Fail before the work is done if `folder` cannot be made or written to."""
    _probe(next(path for path in (folder, *folder.parents) if path.exists()), folder)


def _probe(folder: Path, path: Path) -> None:
    try:
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise OSError(f"cannot write {path}: {error.strerror}") from error


def write_array(path: Path, name: str, array: np.ndarray, columns: list[str], kept: dict) -> None:
    """Write a vector or matrix as the array `name`, or as `columns` after the `kept` ones."""
    if array.dtype == object:
        array = np.array(array.tolist())  # labels, which would otherwise need pickle
    with atomic_write(path) as file:
        match path.suffix.lower():
            case ".npy":
                np.save(file, array)
            case ".npz":
                np.savez(file, **{name: array})  # type: ignore[arg-type]
            case ".mat":
                if array.nbytes >= 2**31:
                    raise ValueError("a .mat file holds at most 2 GB per array: write a .npy file")
                # As objects, strings become a cell array and not a padded character matrix.
                cells = array.astype(object) if array.dtype.kind == "U" else array
                scipy.io.savemat(file, {name: cells}, oned_as="column")
            case _:
                results = dict(zip(columns, array.reshape(len(array), -1).T, strict=True))
                own = {f"input_{key}" if key in results else key: kept[key] for key in kept}
                _write_table(file, path, own | results, len(own))


def _write_table(file: BinaryIO, path: Path, table: dict[str, Any], n_kept: int) -> None:
    pa = library("pyarrow", path)
    if path.suffix.lower() == ".parquet":
        library("pyarrow.parquet", path).write_table(pa.table(table), file)
        return
    columns = [c if isinstance(c, pa.ChunkedArray) else pa.array(c) for c in table.values()]
    for i, column in enumerate(columns):
        if not pa.types.is_primitive(column.type):
            cells = ("" if cell is None else str(cell) for cell in column.to_pylist())
            # A kept id such as -5 is no formula, and must still match its row.
            columns[i] = [
                c if i < n_kept and _NEGATIVE.fullmatch(c) else as_spreadsheet_text(c)
                for c in cells
            ]
    csv = library("pyarrow.csv", path)
    options = csv.WriteOptions(delimiter="\t" if path.suffix.lower() == ".tsv" else ",")
    csv.write_csv(pa.table(columns, list(map(as_spreadsheet_text, table))), file, options)
