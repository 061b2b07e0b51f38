"""Parquet, in one file or a folder of them. Rows are decoded a batch at a time."""

import argparse
import bisect
import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ctrlfast._cli.formats import Data, Refusal, columns, held_if_small, library, reading
from ctrlfast._data.kinds import as_labels
from ctrlfast._data.stored import StoredRows

SUFFIXES = (".parquet", ".pq")
_BATCH_ENTRIES = 2**21
_BUFFER_BYTES = 2**16


def read_table(path: Path, args: argparse.Namespace, wanted: list[str]) -> Data:
    files = _Files(path)
    names, index = files.schema.names, (files.schema.pandas_metadata or {}).get("index_columns", [])
    label, kept, features = columns.pick(names, args, wanted, index)
    reader = _Reader(files, [names[i] for i in features])
    rows = held_if_small(StoredRows(reader.read, reader.shape, reader.dtype))
    labels = as_labels(files.column(label[0])) if label else None
    named = reader.features != list(map(str, range(len(features))))
    return Data(rows, labels, reader.features, named, {names[i]: files.column(i) for i in kept})


def read_column(path: Path, name: str | None) -> np.ndarray:
    """The column `name`, or the only one."""
    files = _Files(path)
    return as_labels(files.column(columns.of_labels(files.schema.names, name, path)))


def is_part(path: Path) -> bool:
    """Whether `path` is a Parquet file, by its name or its first bytes, or a folder with one."""
    if path.is_dir():
        return any(map(is_part, path.glob("[!._]*")))
    with path.open("rb") as file:
        return path.suffix.lower() in SUFFIXES or file.read(4) == b"PAR1"


class _Files:
    """The row groups of all parts, in the order of the numbers in their names."""

    def __init__(self, path: Path) -> None:
        self.path = path
        found = filter(is_part, path.glob("[!._]*")) if path.is_dir() else [path]
        parts = sorted(found, key=lambda p: re.sub(r"\d+", lambda m: m[0].zfill(20), p.name))
        self.groups: list[tuple[Path, int]] = []
        self.starts = [0]
        for part in parts:
            if part.is_dir():
                raise Refusal(f"it holds the folder {part.name}: name one folder of files")
            with self._open(part) as file:
                if self.groups and file.schema_arrow != self.schema:
                    raise Refusal(f"{part.name} differs from {parts[0].name} in columns or types")
                self.schema: Any = file.schema_arrow
                for group in range(file.num_row_groups):
                    self.groups.append((part, group))
                    self.starts.append(self.starts[-1] + file.metadata.row_group(group).num_rows)
        if not self.starts[-1]:
            raise Refusal("it holds no rows in Parquet")

    def _open(self, part: Path) -> Any:
        parquet = library("pyarrow.parquet", self.path)
        # Unbuffered, the library would hold each row group whole, however large.
        with reading(part, opening=True):
            return parquet.ParquetFile(part, buffer_size=_BUFFER_BYTES, pre_buffer=False)

    def batches(self, names: list[str], first_group: int, n_rows: int) -> Iterator[Any]:
        """The columns `names`, up to `n_rows` at a time, from a row group to the end."""
        for part, groups in itertools.groupby(self.groups[first_group:], lambda pair: pair[0]):
            with self._open(part) as file:
                for _, group in groups:
                    yield from file.iter_batches(n_rows, [group], names, use_threads=False)

    def column(self, position: int) -> Any:
        name = self.schema.names[position]
        parts = [batch[name] for batch in self.batches([name], 0, _BATCH_ENTRIES)]
        return library("pyarrow", self.path).chunked_array(parts)


class _Reader:
    """Reads features. It goes on from its last batch, so that a pass decodes each row once."""

    def __init__(self, files: _Files, names: list[str]) -> None:
        self.files, self.names = files, names
        first, self.features = self._matrix(next(files.batches(names, 0, 1)), 0)
        self.shape, self.dtype = (files.starts[-1], first.shape[1]), first.dtype
        # The rows that are decoded, and where they start. No row lies here, so the first restarts.
        self._block, self._start = first, self.shape[0]

    def read(self, rows: slice) -> np.ndarray:
        result = np.empty((rows.stop - rows.start, self.shape[1]), self.dtype)
        done = 0
        while done < len(result):
            with reading(self.files.path):
                self._seek(row := rows.start + done)
            piece = self._block[row - self._start : rows.stop - self._start]
            result[done : done + len(piece)] = piece
            done += len(piece)
        return result

    def _seek(self, row: int) -> None:
        group = bisect.bisect_right(self.files.starts, row) - 1
        if row < self._start or self.files.starts[group] > self._start + len(self._block):
            size = max(1, _BATCH_ENTRIES // self.shape[1])
            self._batches = self.files.batches(self.names, group, size)
            self._block, self._start = self._block[:0], self.files.starts[group]
        while row >= self._start + len(self._block):
            self._start += len(self._block)
            self._block, features = self._matrix(next(self._batches), self._start)
            if features != self.features:
                raise Refusal(f"its lists change in length at sample {self._start + 1}")

    def _matrix(self, batch: Any, first_row: int) -> tuple[np.ndarray, list[str]]:
        return columns.matrix({name: _cells(batch[name]) for name in self.names}, (), first_row)


def _cells(column: Any) -> np.ndarray:
    """An Arrow column in NumPy. Equally long lists or tensors become a matrix in one step."""
    column = getattr(column, "storage", column)
    if re.match(r"\w*list<", str(column.type)) and not column.null_count:
        lengths = column.value_lengths().to_numpy()
        if lengths.min() == lengths.max() > 0:
            return _cells(column.flatten()).reshape(len(column), -1)
    return column.to_numpy(zero_copy_only=False)
