"""The files that the command reads. Each format is decoded by its own library."""

import contextlib
import functools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from ctrlfast._arrays import Array
from ctrlfast._data.stored import StoredRows
from ctrlfast._util.extras import require

# A file whose rows take more than this stays on disk, and is read a slab at a time.
_STREAM_BYTES = 2**26
# A spreadsheet runs a cell that starts so as a formula, unless a quote stands before it.
_FORMULA = re.compile(r"'*[=+\-@\t\r]")


class Refusal(ValueError):
    """What is wrong with a file's contents, in words that never call a sound file damaged."""


class Lazy(Mapping[str, Any]):
    """Named values, each loaded when it is first wanted."""

    def __init__(self, names: Iterable[str], load: Callable[[str], Any]) -> None:
        self._names, self._load = dict.fromkeys(names), functools.cache(load)

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __getitem__(self, name: str) -> Any:
        return self._load(name)

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


def library(module: str, path: Path) -> ModuleType:
    return require(module, "files", str(path))


def held_if_small(rows: StoredRows) -> Array:
    return rows if rows.size * rows.dtype.itemsize > _STREAM_BYTES else rows[:]


def as_spreadsheet_text(text: str) -> str:
    return f"'{text}" if _FORMULA.match(text) else text


def from_spreadsheet_text(text: str) -> str:
    return text[1:] if text[:1] == "'" and _FORMULA.match(text) else text


def listed(items: Sequence[Any]) -> str:
    shown = [str(item)[:40] for item in items]
    return ", ".join(shown if len(shown) <= 12 else [*shown[:6], "…", *shown[-6:]])


def sample_at(row: int, lines: Sequence[int]) -> str:
    """A row's place, in words. `lines` holds each row's line if the file is text."""
    return f"sample {row + 1}" + (f" (line {lines[row]})" if lines else "")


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
