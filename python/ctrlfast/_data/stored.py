"""A matrix that stays where it is stored, and is read a few rows at a time."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from scipy import sparse

from ctrlfast._util.memory import check_memory
from ctrlfast._util.progress import progress

_SLAB_ENTRIES = 2**21
# Wide rows, and large chunks, make a slab grow up to this size.
_LARGEST_SLAB_BYTES = 2**28
_MIN_SLAB_ROWS = 256
# Reading through a gap of this size is cheaper than a second read.
_GAP_BYTES = 2**16


class StoredRows:
    """A read-only matrix whose `[rows]` is a NumPy array.

    `rows` is a slice, a mask, or indices from 0 up in any order. The values come from `read`, which
    gets a slice. The store decodes `chunk_rows` rows together, so a pass should go by `slabs`.
    """

    ndim = 2

    def __init__(self, read: Callable, shape: tuple, dtype: Any, chunk_rows: int = 1) -> None:
        self._read_span, self.shape, self.dtype = read, tuple(map(int, shape)), np.dtype(dtype)
        self.size = self.shape[0] * self.shape[1]
        row_bytes = max(1, self.shape[1] * self.dtype.itemsize)
        wanted = max(_MIN_SLAB_ROWS, _SLAB_ENTRIES // max(1, self.shape[1]))
        whole_chunks = max(1, wanted // chunk_rows) * chunk_rows
        self.slab_rows = max(1, min(whole_chunks, _LARGEST_SLAB_BYTES // row_bytes))
        self._gap = max(chunk_rows, _GAP_BYTES // row_bytes)

    def __len__(self) -> int:
        return self.shape[0]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[:], dtype)

    def __getitem__(self, rows: slice | np.ndarray) -> np.ndarray:
        wanted = range(len(self))[rows] if isinstance(rows, slice) else np.asarray(rows)
        if isinstance(wanted, np.ndarray) and wanted.dtype == np.bool:
            wanted = np.flatnonzero(wanted)
        what = f"reading {len(wanted)} rows of {self.shape[1]} features at once"
        check_memory(len(wanted) * self.shape[1] * self.dtype.itemsize, what, "use fewer rows")
        if isinstance(wanted, range) and wanted.step == 1 and wanted:
            return self._read(wanted.start, wanted.stop)
        return self._gather(np.asarray(wanted, np.intp))

    def slabs(self) -> Iterator[tuple[slice, np.ndarray]]:
        """Each span of rows with its values. On a terminal, a slow pass shows its progress."""
        n = len(self)
        with progress(total=n, desc="reading", unit=" rows") as bar:
            for start in range(0, n, self.slab_rows):
                stop = min(n, start + self.slab_rows)
                yield slice(start, stop), self._read(start, stop)
                bar.update(stop - start)

    def _read(self, start: int, stop: int) -> np.ndarray:
        block = self._read_span(slice(start, stop))
        if np.ma.is_masked(block):
            raise ValueError("the array has masked entries: drop or fill them")
        return block.toarray() if sparse.issparse(block) else np.asarray(block)

    def _gather(self, rows: np.ndarray) -> np.ndarray:
        """Read rows in rising order, and in runs that lie close together in one slab."""
        result = np.empty((len(rows), self.shape[1]), self.dtype)
        order = np.argsort(rows, kind="stable")
        rising = rows[order]
        apart = (np.diff(rising) > self._gap) | (np.diff(rising // self.slab_rows) > 0)
        for run in filter(len, np.split(order, np.flatnonzero(apart) + 1)):
            start, stop = int(rows[run[0]]), int(rows[run[-1]]) + 1
            result[run] = self._read(start, stop)[rows[run] - start]
        return result
