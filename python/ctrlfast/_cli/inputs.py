"""The samples and labels that a command's arguments name."""

import argparse
import math
import re
import shlex
import warnings
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Literal

import numpy as np
from scipy import sparse

from ctrlfast._arrays import Array
from ctrlfast._cli import labels, layouts
from ctrlfast._cli.formats import arrays, columns, parquet, reading, text

# Whether a command cannot do without labels, uses those that are named, or takes none.
Need = Literal["required", "optional", "none"]

_SUFFIXES = (*arrays.OPENERS, *parquet.SUFFIXES, *text.SEPARATORS, *text.COMPRESSED)
_SOURCE = re.compile(f"(.*?(?:{'|'.join(map(re.escape, _SUFFIXES))})):(.+)", re.IGNORECASE)
_ROWS_COMPARED = 100
_OTHER_AXIS = ". The samples may lie on another axis: see --transpose and --sample-axis"


@dataclass
class Data:
    X: Array
    y: np.ndarray | None
    names: list[str] | None  # of the features
    sample_shape: tuple[int, ...]  # before it was flattened to a row


def split_source(source: str) -> tuple[Path, str | None]:
    """The file, and the name of the array or column, in `FILE` or `FILE:NAME`."""
    match = None if Path(source).exists() else _SOURCE.fullmatch(source)
    return (Path(match[1]), match[2]) if match else (Path(source), None)


def read(
    args: argparse.Namespace,
    need: Need,
    usual: str = "X",
    width: int | None = None,
    names: Any = None,
) -> Data:
    """The data of a command. `usual` is the array to look for where none is named.

    A fitted model takes `width` features. If it knows their `names`, they pick a table's columns.
    """
    path, name = split_source(args.data)
    if args.label is not None and args.labels is not None:
        raise ValueError(f"both --label and {args.labels} give the labels: keep one")
    if not _is_table(path):
        return _ArrayInput(args, need, usual, width).read()
    if name is not None:
        raise ValueError(f"{path} is a table: choose its columns with --label and --drop")
    across = _axis(args, ("rows", "columns")) == 1
    if across and args.label is not None:
        raise ValueError("--label names a column, and here the columns are the samples")
    choice = columns.Choice(args.label, args.drop, None if names is None or across else list(names))
    source = f"column {args.label!r} of {path}"
    if text.text_suffix(path):
        X, names, y = text.read_table(path, choice, _dialect(args))
        y = None if y is None or need == "none" else labels.from_text(y, source)
    else:
        X, names, y = parquet.read_table(path, choice)
        y = None if y is None or need == "none" else labels.cleaned(y, source)
    if names is not None and width is None and not across:
        _warn_of_row_numbers(X[:_ROWS_COMPARED], names, path)
    if across:
        X, names = np.asarray(X).T, None
    if args.labels is not None and need != "none":
        y = _read_labels(args.labels, args, X.shape[0])
        if len(y) != X.shape[0]:
            raise ValueError(_miscount(X.shape, 0, args.labels, y))
    if y is None and need == "required":
        raise ValueError(
            f"the model needs labels: name their column of {path} with --label, or their file "
            "after the data. CTRLSSP, PCAGame and `ctrlfast cluster` need none"
        )
    if width not in (None, X.shape[1]):
        raise ValueError(
            f"{path} has {X.shape[1]} features, and the model takes {width}"
            + (": leave columns out with --label or --drop" if X.shape[1] > (width or 0) else "")
        )
    return Data(X, y, names, X.shape[1:])


def _warn_of_row_numbers(rows: np.ndarray, names: list[str], path: Path) -> None:
    counting = (np.diff(rows, axis=0) == 1).all(axis=0)
    if len(rows) >= 10 and counting.any():
        name = names[counting.argmax()]
        warnings.warn(
            f"column {name!r} of {path} counts the rows, and is taken as a feature: leave it out "
            f"with --drop {shlex.quote(name)}",
            stacklevel=1,
        )


def _is_table(path: Path) -> bool:
    """Whether the file is a table or holds arrays. Any other is refused."""
    path.stat()
    if text.text_suffix(path) or path.suffix.lower() in parquet.SUFFIXES:
        return True
    if path.suffix.lower() in arrays.OPENERS or arrays.is_idx(path):
        return False
    known = ", ".join(suffix for suffix in _SUFFIXES if suffix not in text.COMPRESSED)
    raise ValueError(
        f"cannot read {path}: name a {known} file, or an IDX file such as "
        "train-images-idx3-ubyte.gz. Save a spreadsheet as CSV"
    )


def _dialect(args: argparse.Namespace) -> text.Dialect:
    return text.Dialect(**{field.name: getattr(args, field.name) for field in fields(text.Dialect)})


def _axis(args: argparse.Namespace, shape: tuple) -> int:
    if not -len(shape) <= (args.sample_axis or 0) < len(shape):
        raise ValueError(f"{args.data} has {len(shape)} axes, so none is axis {args.sample_axis}")
    return (args.sample_axis or 0) % len(shape)


def _miscount(shape: tuple[int, ...], axis: int, source: str, y: np.ndarray) -> str:
    hint = _OTHER_AXIS if len(y) in shape else ""
    return f"the data has {shape[axis]} samples, and {source} has {len(y)} labels{hint}"


def _read_labels(source: str, args: argparse.Namespace, *counts: int) -> np.ndarray:
    """The labels in `source`. The data has one of `counts` samples."""
    path, name = split_source(source)
    if not _is_table(path):
        file = arrays.ArrayFile(path)
        chosen = file.usual_name("y") if name is None else name
        if chosen is None or (vector := file.find(chosen)) is None:
            raise layouts.Unclear(layouts.absent(file, name or "y", "labels"))
        if sparse.issparse(vector) or not layouts.is_vector(vector):
            where = f"{path}:{chosen}" if chosen else path
            raise layouts.Unclear(
                f"{where} must hold a vector of labels, and has shape {vector.shape}"
            )
        with reading(path):
            values = np.asarray(vector).ravel()
        return labels.cleaned(values, source)
    if not text.text_suffix(path):
        return labels.cleaned(parquet.read_column(path, name), source)
    same = path == split_source(args.data)[0]
    dialect = _dialect(args) if same else text.Dialect(encoding=args.encoding)
    cells = text.read_column(path, name, dialect)
    # A header is the one cell too many, and is no class. pandas heads an unnamed column with 0.
    extra = name is None and len(cells) - 1 in counts and len(cells) not in counts
    if extra and (cells[0] not in cells[1:] or (cells[0] == "0" and path.suffix.lower() != ".txt")):
        cells = cells[1:]
    return labels.from_text(cells, source)


class _ArrayInput:
    """Data in a file of arrays, where the array, its labels and its axis may each be unclear."""

    def __init__(self, args: argparse.Namespace, need: Need, usual: str, width: int | None) -> None:
        self.args, self.need, self.usual, self.width = args, need, usual, width
        path, self.name = split_source(args.data)
        if args.label is not None or args.drop:
            raise ValueError(
                f"--label and --drop name the columns of a table, and {path} holds arrays: give "
                "the labels after the data, as FILE or FILE:NAME"
            )
        self.file = arrays.ArrayFile(path)
        self.y: np.ndarray | None = None

    def read(self) -> Data:
        try:
            return self._read()
        except layouts.Unclear as error:
            raise ValueError(f"{error}{self._suggestion()}") from error

    def _read(self) -> Data:
        args, file = self.args, self.file
        chosen = file.usual_name(self.usual) if self.name is None else self.name
        array = None if chosen is None else file.find(chosen)
        shape = () if array is None else array.shape or ()
        if args.labels is not None and self.need != "none":
            self.y = _read_labels(args.labels, args, *shape)
        if array is None:
            raise layouts.Unclear(layouts.absent(file, self.name or self.usual, "data"))
        self.name = chosen
        if array.dtype.kind not in "biuf":
            raise ValueError(f"{args.data} must hold real numbers, not {array.dtype}")
        if len(shape) < 2 or 0 in shape:
            raise ValueError(f"{args.data} must hold one row per sample, and has shape {shape}")
        axis = _axis(args, shape)
        sample_shape = shape[:axis] + shape[axis + 1 :]
        if self.width not in (None, math.prod(sample_shape)):
            elsewhere = self.width in (math.prod(shape) // size for size in shape)
            raise layouts.Unclear(
                f"{args.data} has {math.prod(sample_shape)} features, and the model takes "
                f"{self.width}{_OTHER_AXIS if elsewhere else ''}"
            )
        self._check_labels(shape, axis)
        X = arrays.sample_rows(array, axis, file.path)
        return Data(X, self.y, None, tuple(size for size in sample_shape if size > 1))

    def _check_labels(self, shape: tuple[int, ...], axis: int) -> None:
        source = self.args.labels
        if self.y is None and self.need == "required":
            if (name := self.file.usual_name("y", only=False)) is None:
                raise layouts.Unclear(
                    f"the model needs labels, and {self.file.path} has no array named y: name "
                    "their file, or FILE:NAME, after the data. CTRLSSP, PCAGame and "
                    "`ctrlfast cluster` need none"
                )
            self.y = _read_labels(source := f"{self.file.path}:{name}", self.args)
        if self.y is not None and len(self.y) != shape[axis]:
            raise layouts.Unclear(_miscount(shape, axis, source, self.y))
        if self.y is None and self.width is None and self.args.sample_axis is None:
            sizes = {len(y): name for name, y in layouts.label_vectors(self.file).items()}
            if shape[0] not in sizes and (fitting := [sizes[n] for n in shape if n in sizes]):
                doubt = (
                    f"{self.args.data} has shape {shape}, and the labels {fitting[0]} beside it "
                    "do not fit axis 0: name the axis of the samples with --sample-axis"
                )
                if self.args.run[1] == "cluster":
                    raise layouts.Unclear(doubt)
                warnings.warn(doubt, stacklevel=1)

    def _suggestion(self) -> str:
        given = None if self.args.labels is None else self.y
        wanted = self.need == "required" or (self.need != "none" and self.args.labels is not None)
        layout = layouts.search(self.file, self.name, given, wanted, self.width)
        return "" if layout is None else f". Try: {layouts.command(self.args, self.file, layout)}"
