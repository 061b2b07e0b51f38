"""The files that commands write, and the checks that come before the work."""

import argparse
import re
import tempfile
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import scipy.io
from scipy import sparse

from ctrlfast._arrays import Array
from ctrlfast._cli.formats import library
from ctrlfast._cli.formats.columns import as_spreadsheet_text
from ctrlfast._cli.inputs import split_source
from ctrlfast._util.atomic import atomic_write
from ctrlfast._util.extras import require

_ARRAYS = (".npy", ".npz", ".mat")
_NEGATIVE = re.compile(r"-\d+(\.\d+)?([eE][-+]?\d+)?")
_TABLES = (".csv", ".tsv", ".parquet")


def placed(X: Array, gpu: bool) -> Array:
    """X, or for --gpu its copy on the GPU."""
    if gpu and sparse.issparse(X):
        raise ValueError("--gpu takes dense data only")
    return require("cupy", "cupy", "--gpu").asarray(np.asarray(X)) if gpu else X


def check_suffix(option: str, path: Path, allowed: tuple[str, ...]) -> None:
    if path.suffix.lower() not in allowed:
        raise ValueError(f"{option} must end in one of {', '.join(allowed)}, not {path}")


def check_array_output(args: argparse.Namespace) -> None:
    """Fail before the work is done if `write_array` cannot write the format of --out."""
    if args.keep:
        check_suffix("with --keep, --out", args.out, _TABLES)
    check_suffix("--out", args.out, _ARRAYS + _TABLES)
    if args.out.suffix.lower() in _TABLES:
        library("pyarrow", args.out)


def check_output(path: Path, *sources: str | Path | None) -> None:
    """Fail before the work is done if `path` cannot be written, or is one of the inputs."""
    inputs = [split_source(str(source))[0] for source in sources if source is not None]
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
                _write_table(file, path, library("pyarrow", path).table(own | results), len(own))


def _write_table(file: BinaryIO, path: Path, table: Any, n_kept: int) -> None:
    if path.suffix.lower() == ".parquet":
        return library("pyarrow.parquet", path).write_table(table, file)
    pa, csv = library("pyarrow", path), library("pyarrow.csv", path)
    columns = [
        column if pa.types.is_primitive(column.type) else _as_text(column, kept=i < n_kept)
        for i, column in enumerate(table.columns)
    ]
    options = csv.WriteOptions(delimiter="\t" if path.suffix.lower() == ".tsv" else ",")
    names = list(map(as_spreadsheet_text, table.column_names))
    csv.write_csv(pa.table(columns, names), file, options)


def _as_text(column: Any, kept: bool) -> list[str]:
    cells = ("" if cell is None else str(cell) for cell in column.to_pylist())
    # A kept id such as -5 is no formula, and must still match its row.
    return [c if kept and _NEGATIVE.fullmatch(c) else as_spreadsheet_text(c) for c in cells]
