"""The values of a table's column, whose cells each hold a number or a vector of numbers.

A column `e` of vectors gives the features `e[0]`, `e[1]` and so on. A model keeps those as its
`feature_names_in_`, and so finds the column in a later table.
"""

import contextlib
import math
import re
from collections.abc import Callable, Collection, Iterable
from typing import Any

import numpy as np

# A vector as Python, JSON, NumPy, PyTorch or PostgreSQL prints it. (1,234) could be one number.
_PRINTED = re.compile(r"\s*(\[.*\]|\(.*, .*\)|(array|tensor)\(\[.*\)|\{[-\d].*\})\s*", re.DOTALL)
# What such a text holds beside its numbers.
_WORDS = re.compile(r"np\.\w+|array|tensor|(dtype|device|grad_fn|requires_grad)=\S+")
_PUNCTUATION = str.maketrans("[](){},", 7 * " ")
_ELEMENT = re.compile(r"\[\d+\]$")


def is_vector(cell: Any) -> bool:
    """Whether a cell holds a list or an array, or the text of one."""
    if isinstance(cell, str):
        return bool(_PRINTED.fullmatch(cell))
    return isinstance(cell, list | tuple) or getattr(cell, "ndim", 0) > 0


def column_values(cells: np.ndarray, error: Callable[[int], Exception]) -> np.ndarray:
    """A column as a vector of numbers, or as a matrix if its cells hold vectors.

    `error(row)` is raised for the first cell that holds no numbers, or not as many as the first.
    """
    values = cells
    if cells.dtype == object and len(cells) and not isinstance(cells[0], str):
        with contextlib.suppress(ValueError):  # the loop below finds the cell of another length
            values = np.array(cells.tolist())
    if values.dtype.kind in "biufc" and 0 not in values.shape[1:]:
        return values if values.ndim < 3 else values.reshape(-1, math.prod(values.shape[1:]))
    rows: list[Any] = []
    try:
        for cell in cells:
            numbers = _numbers(cell)
            if rows and getattr(numbers, "shape", ()) != getattr(rows[0], "shape", ()):
                raise ValueError("another length than the first cell's")
            rows.append(numbers)
    except (TypeError, ValueError) as cause:
        raise error(len(rows)) from cause
    return np.array(rows)


def _numbers(cell: Any) -> Any:
    if not is_vector(cell):
        # `float` would take 2024_01 for 202401, and a date for a count of nanoseconds.
        if isinstance(cell, np.datetime64 | np.timedelta64) or (
            isinstance(cell, str) and "_" in cell
        ):
            raise ValueError("not a number")
        return float(cell)
    if isinstance(cell, str):
        values = np.array(_WORDS.sub("", cell).translate(_PUNCTUATION).split(), float)
    elif (values := np.asarray(cell)).dtype.kind not in "biuf":
        values = np.array([_numbers(item) for item in cell])
    if not values.size:
        raise ValueError("an empty list")
    return values.ravel()


def feature_names(name: Any, values: np.ndarray) -> list[Any]:
    """The names of the features in a column's `column_values`."""
    return [name] if values.ndim == 1 else [f"{name}[{j}]" for j in range(values.shape[1])]


def source_columns(features: Iterable[str], columns: Collection[Any]) -> list[str]:
    """The columns, in order, that give these features in a table that has `columns`."""
    present = set(columns)
    return list(dict.fromkeys(f if f in present else _ELEMENT.sub("", f) for f in features))


def side_by_side(columns: Iterable[np.ndarray]) -> np.ndarray:
    """The `column_values` of several columns as one matrix."""
    # Gathering into rows of the transpose writes each column's values consecutively.
    return np.vstack([values.T for values in columns]).T
