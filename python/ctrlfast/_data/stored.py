"""A matrix that stays where it is stored, and is read a tile at a time."""

from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any, Protocol

import numpy as np
from scipy import sparse
from tqdm.auto import tqdm

from ctrlfast._util.memory import check_memory

_SLAB_ENTRIES = 2**21
# Wide rows, and large chunks, make a slab grow up to this size.
_LARGEST_SLAB_BYTES = 2**28
_MIN_SLAB_ROWS = 256
# Reading through a gap of this size is cheaper than a second read.
_GAP_BYTES = 2**16


class Store(Protocol):
    """What HDF5 and Zarr arrays have in common."""

    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def dtype(self) -> np.dtype: ...
    def __getitem__(self, tile: tuple[slice, slice], /) -> Any: ...


class StoredRows:
    """A read-only matrix whose `[rows]` and `[rows, columns]` are NumPy arrays.

    `rows` is a slice, a mask, or indices in any order, and `columns` is a slice. The store decodes
    `chunk_rows` rows together, so a pass over it should go by `slabs`.
    """

    ndim = 2
    # BLAS cannot read it in place.
    flags = SimpleNamespace(c_contiguous=False, f_contiguous=False)

    def __init__(self, store: Store, chunk_rows: int = 1) -> None:
        self.store, self.shape = store, tuple(map(int, store.shape))
        self.dtype = np.dtype(store.dtype)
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

    def __getitem__(self, key: Any) -> np.ndarray:
        rows, columns = key if isinstance(key, tuple) else (key, slice(None))
        if isinstance(rows, slice):
            start, stop, step = rows.indices(len(self))
            if step == 1 and start < stop:
                self._check_size(stop - start, columns)
                return self._read(start, stop, columns)
            rows = np.arange(start, stop, step)
        rows = np.asarray(rows)
        if rows.dtype == bool:
            rows = np.flatnonzero(rows)
        return self._gather(rows.ravel().astype(np.intp), columns)[0 if rows.ndim == 0 else ...]

    def slabs(self) -> Iterator[tuple[slice, np.ndarray]]:
        """Each span of rows with its values. On a terminal, a slow pass shows its progress."""
        n = len(self)
        with tqdm(total=n, desc="reading", unit=" rows", delay=1, leave=False, disable=None) as bar:
            for start in range(0, n, self.slab_rows):
                stop = min(n, start + self.slab_rows)
                yield slice(start, stop), self._read(start, stop, slice(None))
                bar.update(stop - start)

    def _check_size(self, n_rows: int, columns: slice) -> int:
        width = len(range(*columns.indices(self.shape[1])))
        what = f"reading {n_rows} rows of {width} features at once"
        check_memory(n_rows * width * self.dtype.itemsize, what, "use fewer rows")
        return width

    def _read(self, start: int, stop: int, columns: slice) -> np.ndarray:
        tile = self.store[start:stop, columns]
        if sparse.issparse(tile):
            return tile.toarray()
        if np.ma.is_masked(tile):
            raise ValueError("the array has masked entries: drop or fill them")
        return np.asarray(tile)

    def _gather(self, rows: np.ndarray, columns: slice) -> np.ndarray:
        result = np.empty((len(rows), self._check_size(len(rows), columns)), self.dtype)
        if len(rows) == 0:
            return result
        if rows.min() < -len(self) or rows.max() >= len(self):
            raise IndexError(f"a row index is out of bounds for {len(self)} rows")
        rows = rows % len(self)
        order = np.argsort(rows, kind="stable")
        rising = rows[order]
        apart = (np.diff(rising) > self._gap) | (np.diff(rising // self.slab_rows) > 0)
        for run in np.split(order, np.flatnonzero(apart) + 1):
            start, stop = int(rows[run[0]]), int(rows[run[-1]]) + 1
            result[run] = self._read(start, stop, columns)[rows[run] - start]
        return result
