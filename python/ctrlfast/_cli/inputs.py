"""The samples and labels that a command's arguments name."""

import argparse
import math
import shlex
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
from scipy import sparse

from ctrlfast._cli import labels
from ctrlfast._cli.formats import Data, arrays, parquet, reading, text

# Whether a command cannot do without labels, uses those that are named, or takes none.
Need = Literal["required", "optional", "none"]

_ROWS_COMPARED = 100
_OTHER_AXIS = ". If the samples lie on another axis, see --transpose and --sample-axis"
# The labels' own file has a dialect of its own, unless it is the data's file too.
_NO_DIALECT = {"sep": None, "decimal": ".", "skip_rows": 0, "header": None}


def split_source(source: str) -> tuple[Path, str | None]:
    """The file, and the name of the array or column, in `FILE` or `FILE:NAME`."""
    path = source
    while ":" in path and not Path(path).exists():
        path = path.rpartition(":")[0]
    return (Path(path), source[len(path) + 1 :] or None) if path else (Path(source), None)


def read(
    args: argparse.Namespace,
    need: Need,
    model: Any = None,
    usual: str = "X",
    features: Sequence[str] = (),
) -> Data:
    """The data of a command. `usual` is the array to look for where none is named.

    The `features`, or those that a fitted `model` knows by name, pick a table's columns.
    """
    path, name = split_source(args.data)
    features = list(getattr(model, "feature_names_in_", features))
    classes, source = getattr(model, "classes_", None), args.labels
    if args.label is not None and source is not None:
        raise ValueError(f"both --label and {source} give the labels: keep one")
    if _is_table(path):
        data = _read_table(path, name, args, features)
        hint = f"name their column of {path} with --label, or their file after the data"
        if model is None:
            _check_counting(data, path)
    else:
        file = arrays.ArrayFile(path)
        data = _read_array(args, file.get(name, usual, "data"))
        hint = f"{path} has no array named y. Name their file, or FILE:NAME, after the data"
        if source is None and need == "required" and file.find("y", "Y") is not None:
            source = str(path)
        if source is None and model is None and args.sample_axis is None and need != "required":
            _check_axis(file, data)
    (n_rows, width), y = data.X.shape, None
    if source is not None and need != "none":
        y = _read_labels(source, args, n_rows, classes)
    elif data.y is not None and need != "none":
        source = f"column {args.label!r} of {path}"
        y = labels.from_text(data.y, source, classes) if len(data.lines) else data.y
        y = labels.cleaned(y, source, data.lines)
    if width != (wanted := getattr(model, "n_features_in_", width)):
        raise ValueError(
            f"{args.data} has {width} features, and the model takes {wanted}. A table's other "
            f"columns are left out with --label or --drop{_OTHER_AXIS}"
        )
    if features and data.named and data.names != features:
        raise ValueError(f"the vectors of {path} differ in length from those of the model")
    if y is None and need == "required":
        raise ValueError(
            f"the model needs labels: {hint}. CTRLSSP, PCAGame and `ctrlfast cluster` need none"
        )
    if y is not None and len(y) != n_rows:
        raise ValueError(
            f"the data has {n_rows} samples, and {source} has {len(y)} labels{_OTHER_AXIS}"
        )
    if y is not None and classes is not None:
        y = labels.as_classes(y, classes, source)
    return data._replace(y=y)


def _is_table(path: Path) -> bool:
    """Whether the file is a table or holds arrays. Any other is refused."""
    path.stat()
    if path.is_dir() or text.text_suffix(path) or parquet.is_part(path):
        return not (path.suffix.lower() == ".dat" and arrays.is_idx(path))
    if path.suffix.lower() in arrays.OPENERS or arrays.is_idx(path):
        return False
    known = ", ".join([*arrays.OPENERS, *parquet.SUFFIXES, *text.SEPARATORS])
    raise ValueError(
        f"cannot read {path}: name a {known} file, or an IDX file such as "
        "train-images-idx3-ubyte.gz. Save a spreadsheet as CSV"
    )


def _axis(args: argparse.Namespace, n_axes: int) -> int:
    if not -n_axes <= (args.sample_axis or 0) < n_axes:
        raise ValueError(f"{args.data} has {n_axes} axes, so none is axis {args.sample_axis}")
    return (args.sample_axis or 0) % n_axes


def _read_table(path: Path, name: Any, args: argparse.Namespace, features: list[str]) -> Data:
    if name is not None:
        raise ValueError(f"{path} is a table: choose its columns with --label and --drop")
    if (across := _axis(args, 2) == 1) and (args.label is not None or args.keep):
        raise ValueError("--label and --keep name columns, and here the columns are the samples")
    read_table = text.read_table if text.text_suffix(path) else parquet.read_table
    with reading(path):
        data = read_table(path, args, [] if across else features)
    return Data(np.asarray(data.X).T) if across else data


def _check_counting(data: Data, path: Path) -> None:
    counting = (np.diff(data.X[:_ROWS_COMPARED].astype(float), axis=0) == 1).all(axis=0)
    if data.names and len(data.X) >= 10 and counting.any():
        name = data.names[counting.argmax()]
        warnings.warn(
            f"column {name!r} of {path} counts the rows, and is taken as a feature: leave it out "
            f"with --drop {shlex.quote(name)}"
        )


def _read_array(args: argparse.Namespace, array: Any) -> Data:
    path, shape = split_source(args.data)[0], array.shape or ()
    if args.label is not None or args.drop or args.keep:
        raise ValueError(
            f"--label, --drop and --keep name the columns of a table, and {path} holds arrays: "
            "give the labels after the data, as FILE or FILE:NAME"
        )
    if array.dtype.kind not in "biuf":
        raise ValueError(f"{args.data} must hold real numbers, not {array.dtype}")
    if len(shape) < 2 or 0 in shape:
        raise ValueError(f"{args.data} must hold one row per sample, and has shape {shape}")
    axis = _axis(args, len(shape))
    sample_shape = tuple(size for i, size in enumerate(shape) if i != axis and size > 1)
    return Data(arrays.sample_rows(array, axis, path), sample_shape=sample_shape)


def _check_axis(file: arrays.ArrayFile, data: Data) -> None:
    """MATLAB's samples are often columns, and with no labels nothing else would show that."""
    held = file.listing() if file.path.suffix.lower() == ".mat" else {}
    lengths = {max(a.shape): name for name, a in held.items() if _is_vector(a)}
    if data.X.shape[0] not in lengths and (fitting := lengths.keys() & data.sample_shape):
        vector = lengths[min(fitting)]
        warnings.warn(f"the vector {vector} of {file.path} does not fit axis 0{_OTHER_AXIS}")


def _is_vector(array: Any) -> bool:
    shape = array.shape or (0,)
    return not sparse.issparse(array) and math.prod(shape) == max(shape) > 0


def _read_labels(source: str, args: argparse.Namespace, n_rows: int, classes: Any) -> np.ndarray:
    path, name = split_source(source)
    if not _is_table(path):
        vector = arrays.ArrayFile(path).get(name, "y", "labels")
        if not _is_vector(vector):
            raise ValueError(
                f"{source} must hold a vector of labels, not one of shape {vector.shape}: name "
                "their array as FILE:NAME"
            )
        with reading(path):
            values = vector[()].ravel()
        return labels.cleaned(values, source)
    if path != split_source(args.data)[0]:
        args = argparse.Namespace(**vars(args) | _NO_DIALECT)
    with reading(path):
        if not text.text_suffix(path):
            return labels.cleaned(parquet.read_column(path, name), source)
        cells = text.read_column(path, name, args)
    # A header is the one cell too many, and is no class. pandas heads an unnamed column with 0.
    extra = name is None and len(cells) == n_rows + 1
    if extra and (cells[0] not in cells[1:] or (cells[0] == "0" and path.suffix.lower() != ".txt")):
        cells = cells[1:]
    return labels.cleaned(labels.from_text(cells, source, classes), source)
