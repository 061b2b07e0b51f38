"""Parquet, in one file or a folder of them. Rows are decoded a batch at a time."""

import bisect
import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ctrlfast._cli.formats import Refusal, held_if_small, library, listed, reading
from ctrlfast._cli.formats.columns import Choice, Table, is_index, matrix
from ctrlfast._data.kinds import as_labels
from ctrlfast._data.stored import StoredRows

SUFFIXES = (".parquet", ".pq")
_BATCH_ENTRIES = 2**21
_BUFFER_BYTES = 2**16


def read_table(path: Path, choice: Choice) -> Table:
    files = _Files(path)
    names = files.schema.names
    # The index that pandas saved is no feature, unless a model was fitted on it.
    index = (files.schema.pandas_metadata or {}).get("index_columns", [])
    index = [name for name in index if name in names and not choice.features]
    label, kept, features = choice._replace(drop=[*choice.drop, *index]).pick(names, named=True)
    store = _Rows(files, [names[i] for i in features])
    named = store.features != list(map(str, range(len(features))))
    labels = files.labels(names[label[0]]) if label else None
    texts = {names[i]: files.column(names[i]) for i in kept}
    return Table(held_if_small(StoredRows(store)), store.features, named, labels, texts)


def read_column(path: Path, name: str | None) -> np.ndarray:
    """The column `name`, or the only one."""
    files = _Files(path)
    names = files.schema.names
    found = Choice(name).label_index(names) or [i for i, n in enumerate(names) if not is_index(n)]
    if len(found) != 1:
        raise Refusal(f"it has {listed(names)}: name the labels as {path}:COLUMN")
    return files.labels(names[found[0]])


def _is_part(path: Path) -> bool:
    """Whether `path` is a Parquet file, by its name or its first bytes, or a folder with one."""
    if path.is_dir():
        return any(map(_is_part, path.glob("[!._]*")))
    with path.open("rb") as file:
        return path.suffix.lower() in SUFFIXES or file.read(4) == b"PAR1"


class _Files:
    """The row groups of all parts, in the order of the numbers in their names."""

    def __init__(self, path: Path) -> None:
        self.path, self._parquet = path, library("pyarrow.parquet", path)
        found = filter(_is_part, path.glob("[!._]*")) if path.is_dir() else [path]
        parts = sorted(found, key=lambda p: re.sub(r"\d+", lambda m: m[0].zfill(20), p.name))
        self.groups: list[tuple[Path, int]] = []
        self.starts = [0]
        self.schema: Any = None
        for part in parts:
            if part.is_dir():
                raise Refusal(f"it holds the folder {part.name}: name one folder of files")
            with self.open(part) as file:
                if self.groups and not file.schema_arrow.equals(self.schema):
                    raise Refusal(f"{part.name} differs from {parts[0].name} in columns or types")
                self.schema = file.schema_arrow
                for group in range(file.num_row_groups):
                    self.groups.append((part, group))
                    self.starts.append(self.starts[-1] + file.metadata.row_group(group).num_rows)
        if not self.starts[-1]:
            raise Refusal("it holds no rows in Parquet")

    def open(self, part: Path) -> Any:
        # Unbuffered, the library would hold each row group whole, however large.
        with reading(part, opening=True):
            return self._parquet.ParquetFile(part, buffer_size=_BUFFER_BYTES, pre_buffer=False)

    def batches(self, names: list[str], first_group: int, n_rows: int) -> Iterator[Any]:
        """The columns `names`, up to `n_rows` at a time, from a row group to the end."""
        for part, groups in itertools.groupby(self.groups[first_group:], lambda pair: pair[0]):
            with self.open(part) as file:
                for _, group in groups:
                    yield from file.iter_batches(n_rows, [group], names, use_threads=False)

    def column(self, name: str) -> Any:
        parts = [batch[name] for batch in self.batches([name], 0, _BATCH_ENTRIES)]
        return library("pyarrow", self.path).chunked_array(parts)

    def labels(self, name: str) -> np.ndarray:
        return as_labels(self.column(name))


class _Rows:
    """A `Store` that goes on from its last batch, so that a pass decodes each row once."""

    def __init__(self, files: _Files, names: list[str]) -> None:
        self.files, self.names = files, names
        first, self.features = self._matrix(next(files.batches(names, 0, 1)), 0)
        self.shape, self.dtype = (files.starts[-1], first.shape[1]), first.dtype
        self._restart(0)

    def __getitem__(self, tile: tuple[slice, slice]) -> np.ndarray:
        row, stop, _ = tile[0].indices(self.shape[0])
        width = len(range(*tile[1].indices(self.shape[1])))
        result = np.empty((stop - row, width), self.dtype)
        done = 0
        with reading(self.files.path):
            while row + done < stop:
                self._seek(row + done)
                piece = self._block[row + done - self._start : stop - self._start, tile[1]]
                result[done : done + len(piece)] = piece
                done += len(piece)
        return result

    def _matrix(self, batch: Any, first_row: int) -> tuple[np.ndarray, list[str]]:
        columns = [(name, batch[name].to_numpy(zero_copy_only=False)) for name in self.names]
        return matrix(columns, first_row=first_row)

    def _restart(self, group: int) -> None:
        size = max(1, _BATCH_ENTRIES // self.shape[1])
        self._batches = self.files.batches(self.names, group, size)
        self._start, self._block = self.files.starts[group], np.empty((0, self.shape[1]))

    def _seek(self, row: int) -> None:
        group = bisect.bisect_right(self.files.starts, row) - 1
        if row < self._start or self.files.starts[group] > self._start + len(self._block):
            self._restart(group)
        while row >= self._start + len(self._block):
            self._start += len(self._block)
            self._block, features = self._matrix(next(self._batches), self._start)
            if features != self.features:
                raise Refusal(f"its lists change in length at sample {self._start + 1}")
