"""Which columns of a table are features and labels, and their values."""

import argparse
import fnmatch
import functools
import re
import shlex
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ctrlfast._cli.formats import Refusal, listed, sample_at
from ctrlfast._data import vectors

# What pandas and R call the index that they save, and what pandas calls it after reading it back.
_INDEX = re.compile(r"|Unnamed: \d+(\.\d+)?|__index_level_\d+__|__null_dask_index__")
_MISSING = {"", "na", "n/a", "#n/a", "nan", "null", "none", "?", "-", "inf", "-inf"}
# A spreadsheet runs a cell that starts so as a formula, unless a quote stands before it.
_FORMULA = re.compile(r"'*[=+\-@\t\r]")


def pick(
    names: list[str], args: argparse.Namespace, wanted: list[str], index: Sequence[str] = ()
) -> tuple[list[int], list[int], list[int]]:
    """The positions of the labels, of the columns to keep, and of the features.

    The features are those `wanted` by a model, or else all columns that are left but the `index`.
    """
    label = [] if args.label is None else _matches(args.label, names, "--label")
    if len(label) > 1:
        raise Refusal(f"--label {args.label} fits {len(label)} columns: name one")
    kept = [i for pattern in args.keep for i in _matches(pattern, names, "--keep")]
    left_out = {*label, *(i for name in args.drop for i in _matches(name, names, "--drop"))}
    free = [i for i in range(len(names)) if i not in left_out]
    rest = (names[i] for i in free if not (i in kept or names[i] in index or is_index(names[i])))
    wanted = vectors.source_columns(wanted, names) or list(rest)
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


def of_labels(names: list[str], name: str | None, path: Path) -> int:
    """The position of the column `name` in a table of labels, or else of its only column."""
    others = [i for i, other in enumerate(names) if not is_index(other)]
    if len(found := others if name is None else _matches(name, names, "--label")) != 1:
        raise Refusal(f"it has {listed(names)}: name the labels as {path}:COLUMN")
    return found[0]


def as_spreadsheet_text(text: str) -> str:
    return f"'{text}" if _FORMULA.match(text) else text


def from_spreadsheet_text(text: str) -> str:
    return text[1:] if text[:1] == "'" and _FORMULA.match(text) else text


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


def matrix(columns: dict[str, Any], lines: Any, first_row: int = 0) -> tuple[np.ndarray, list[str]]:
    """Named columns side by side, and the names of the features that they give."""
    parts, names = [], []
    for name, cells in columns.items():
        refusal = functools.partial(_refusal, name, cells, lines, first_row)
        values = vectors.column_values(cells, refusal)
        if not (finite := np.isfinite(values)).all():
            raise refusal(int(np.nonzero(~finite)[0][0]))
        parts.append(values)
        names += vectors.feature_names(name, values)
    return vectors.side_by_side(parts), names


def _refusal(name: str, cells: Any, lines: Sequence[int], first_row: int, row: int) -> Refusal:
    """What is wrong with a cell that gives no finite numbers, and the remedy."""
    text, drop = str(cells[row]).strip(), f"leave the column out with --drop {shlex.quote(name)}"
    fault, remedy = f"the text {text[:40]!r}", "features are numbers"
    if text.lower() in _MISSING:
        spelt = isinstance(cells[row], str)
        fault = f"a missing value ({text!r})" if spelt else "a missing or infinite value"
        remedy = "fill it in, remove that row"
    elif vectors.is_vector(cells[row]) or vectors.is_vector(cells[0]):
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
