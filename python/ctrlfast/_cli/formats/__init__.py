"""The files that the command reads. Each format is decoded by its own library."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from ctrlfast._arrays import Array
from ctrlfast._data.stored import StoredRows
from ctrlfast._util.extras import require

# A file whose rows take more than this stays on disk, and is read a slab at a time.
_STREAM_BYTES = 2**26


class Refusal(ValueError):
    """What is wrong with a file's contents, in words that never call a sound file damaged."""


class Data(NamedTuple):
    """What a command reads. A file of arrays has no columns, and only text has lines."""

    X: Array
    y: Any = None
    names: Sequence[str] = ()  # of the features
    named: bool = False  # whether those are the file's own names, and not positions
    kept: dict[str, Any] = {}  # the columns of --keep  # noqa: RUF012
    lines: Any = ()  # where each row starts in the file
    sample_shape: tuple[int, ...] = ()  # before it was flattened to a row


def lazy(names: Iterable[Any], load: Callable[[Any], Any]) -> dict[str, Callable[[], Any]]:
    """A tree: for each name, a function that loads an array or a further tree."""
    return {str(name): functools.partial(load, name) for name in names}


def library(module: str, path: Path) -> ModuleType:
    return require(module, "files", str(path))


def held_if_small(rows: StoredRows) -> Array:
    return rows if rows.size * rows.dtype.itemsize > _STREAM_BYTES else rows[:]


def listed(items: Sequence[Any]) -> str:
    shown = [str(item)[:40] for item in items]
    return ", ".join(shown if len(shown) <= 12 else [*shown[:6], "…", *shown[-6:]])


def sample_at(row: int, lines: Sequence[int]) -> str:
    """A row's place, in words. `lines` holds each row's line if the file is text."""
    return f"sample {row + 1}" + (f" (line {lines[row]})" if len(lines) else "")


@contextlib.contextmanager
def reading(path: Path, opening: bool = False) -> Iterator[None]:
    """Name the file in any failure. Only one that its library fails in `opening` is damaged."""
    try:
        yield
    except (MemoryError, ImportError, PermissionError, IsADirectoryError):
        raise
    except Exception as error:  # each library fails in its own ways
        fault = str(error).removeprefix(f"cannot read {path}: ")
        if "object" in fault.lower() and path.suffix.lower() in (".npy", ".npz"):
            fault = "it holds pickled objects. Save it again after .astype(str) or .astype(float)"
        elif isinstance(error, UnicodeError):
            fault += ": name its encoding with --encoding"
        elif opening and not isinstance(error, Refusal | NotImplementedError):
            fault = f"it is damaged, or is not a {path.suffix} file ({error})"
        raise Refusal(f"cannot read {path}: {fault}") from error
