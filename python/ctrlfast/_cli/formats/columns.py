"""Which columns of a table are features and labels, and their values."""

import fnmatch
import functools
import re
import shlex
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ctrlfast._arrays import Array
from ctrlfast._cli.formats import Refusal, listed, sample_at
from ctrlfast._data.vectors import (
    column_values,
    feature_names,
    is_vector,
    side_by_side,
    source_columns,
)

# What pandas and R call the index that they save, and what pandas calls it after reading it back.
_INDEX = re.compile(r"|Unnamed: \d+(\.\d+)?|__index_level_\d+__|__null_dask_index__")
_MISSING = {"", "na", "n/a", "#n/a", "nan", "null", "none", "?", "-", "inf", "-inf"}


class Table(NamedTuple):
    rows: Array
    names: list[str]  # of the features
    named: bool  # whether those are the file's own names, and not positions
    labels: np.ndarray | None
    kept: dict[str, Any]  # the columns of --keep
    lines: Sequence[int] = ()  # where each row starts in a text file


class Choice(NamedTuple):
    """The columns that the user asked for, and the features that a fitted model takes."""

    label: str | None = None
    drop: Sequence[str] = ()
    keep: Sequence[str] = ()
    features: Sequence[str] = ()

    def label_index(self, names: list[str]) -> list[int]:
        """The position of the labels, if any are asked for."""
        found = [] if self.label is None else _matches(self.label, names, "--label")
        if len(found) > 1:
            raise Refusal(f"--label {self.label} fits {len(found)} columns: name one")
        return found

    def pick(self, names: list[str], named: bool) -> tuple[list[int], list[int], list[int]]:
        """The positions of the labels, of the columns to keep, and of the features."""
        label = self.label_index(names)
        kept = [i for pattern in self.keep for i in _matches(pattern, names, "--keep")]
        left_out = {*label, *(i for name in self.drop for i in _matches(name, names, "--drop"))}
        free = [i for i in range(len(names)) if i not in left_out]
        wanted = source_columns(self.features if named else (), names)
        wanted = wanted or [names[i] for i in free if i not in kept and not is_index(names[i])]
        counts = Counter(names[i] for i in free)
        if twice := [name for name in wanted if counts[name] > 1]:
            raise Refusal(f"several columns are named {twice[0]!r}: rename them, or use --drop")
        if absent := [name for name in wanted if not counts[name]]:
            raise Refusal(
                f"it lacks {len(absent)} of the columns that the model was fitted on: "
                f"{listed(absent)}. {_contents(names)}"
            )
        if not wanted:
            raise Refusal(f"no column is left for the features. {_contents(names)}")
        position = {names[i]: i for i in free}
        return label, kept, [position[name] for name in wanted]


def is_index(name: str) -> bool:
    return bool(_INDEX.fullmatch(name))


def _matches(pattern: str, names: list[str], option: str) -> list[int]:
    """The columns of that name, else the one at that position, else those that fit a pattern."""
    found = [i for i, name in enumerate(names) if name == pattern]
    if not found and re.fullmatch(r"-?\d+", pattern) and -len(names) <= int(pattern) < len(names):
        return [int(pattern) % len(names)]
    found = found or [
        i for i, name in enumerate(names) if fnmatch.fnmatchcase(name.lower(), pattern.lower())
    ]
    if not found:
        raise Refusal(f"{option} {pattern} names no column. {_contents(names)}")
    return found


def _contents(names: list[str]) -> str:
    return f"It has {listed(names)}" + ("" if names[1:] else " alone: see --sep and --skip-rows")


def is_number(text: str) -> bool:
    return bool(re.fullmatch(r"\s*[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|nan|inf)\s*", text, re.I))


def matrix(
    columns: list[tuple[str, np.ndarray]], lines: Sequence[int] = (), first_row: int = 0
) -> tuple[np.ndarray, list[str]]:
    """Named columns side by side, and the names of the features that they give."""
    parts, names = [], []
    for name, cells in columns:
        refusal = functools.partial(_refusal, name, cells, lines, first_row)
        values = column_values(cells, refusal)
        if not (finite := np.isfinite(values)).all():
            raise refusal(int(np.nonzero(~finite)[0][0]))
        parts.append(values)
        names += feature_names(name, values)
    return side_by_side(parts), names


def _refusal(name: str, cells: Any, lines: Sequence[int], first_row: int, row: int) -> Refusal:
    """What is wrong with a cell that gives no finite numbers, and the remedy."""
    text, drop = str(cells[row]).strip(), f"leave the column out with --drop {shlex.quote(name)}"
    fault, remedy = f"the text {text[:40]!r}", "features are numbers"
    if text.lower() in _MISSING:
        spelt = isinstance(cells[row], str)
        fault = f"a missing value ({text!r})" if spelt else "a missing or infinite value"
        remedy = "fill it in, remove that row"
    elif is_vector(cells[row]) or is_vector(cells[0]):
        fault = f"{text[:40]!r}, which lacks numbers or has another length than the first list,"
        remedy = "write each vector in full"
    elif not isinstance(cells[row], str):
        fault = f"a {type(cells[row]).__name__}"
    elif is_number(text.replace(",", ".")):
        remedy = "if that is a decimal comma, add --decimal , and if not, remove the commas"
    elif text == name:
        remedy = "remove that second header"
    elif re.search(r"\d[,;:\t| ]+-?\d+[.,]|\d[;\t|]-?\d", text.replace(",", "", 1)):
        remedy = "name the separator of the columns with --sep"
    elif is_number(str(cells[-1])) or row or re.fullmatch(r"[\W\d]*\d[\W\d]*", text):
        remedy = "write a plain number, with no thousands separator, unit or bracket"
    else:
        remedy += f". Use --label {shlex.quote(name)}, or --header if that is the header"
    where = sample_at(first_row + row, lines)
    return Refusal(f"column {name!r} has {fault} in {where}: {remedy}, or {drop}")
