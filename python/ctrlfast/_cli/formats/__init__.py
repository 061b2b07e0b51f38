"""The files that the command reads. Each format is decoded by its own library."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from ctrlfast._arrays import Array
from ctrlfast._data.stored import StoredRows
from ctrlfast._util.extras import require

# A file whose rows take more than this stays on disk, and is read a slab at a time.
_STREAM_BYTES = 2**26


class Refusal(ValueError):
    """What is wrong with a file's contents, in words that `reading` leaves as they are."""


class Lazy(Mapping[str, Any]):
    """Named values, each loaded when it is first wanted."""

    def __init__(self, names: Iterable[str], load: Callable[[str], Any]) -> None:
        self._names, self._load = dict.fromkeys(names), load
        self._loaded: dict[str, Any] = {}

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __getitem__(self, name: str) -> Any:
        if name not in self._loaded:
            self._loaded[name] = self._load(name)
        return self._loaded[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


def library(module: str, path: Path) -> ModuleType:
    return require(module, "files", str(path))


def held_if_small(rows: StoredRows) -> Array:
    return rows if rows.size * rows.dtype.itemsize > _STREAM_BYTES else rows[:]


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    """Report a library's failure as a fault of the file."""
    try:
        yield
    except Refusal as error:
        raise Refusal(f"{path}: {error}") from error
    except (MemoryError, ImportError, PermissionError, IsADirectoryError):
        raise
    except Exception as error:  # each library fails in its own ways on a damaged file
        if "object" in str(error).lower() and path.suffix.lower() in (".npy", ".npz"):
            advice = "it holds pickled objects. Save it again after .astype(str) or .astype(float)"
        else:
            advice = f"it is damaged, or is not a {path.suffix} file ({error})"
        raise ValueError(f"cannot read {path}: {advice}") from error
