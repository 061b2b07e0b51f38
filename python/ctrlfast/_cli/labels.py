"""Labels as files hold them, turned into integers or strings."""

import re
import unicodedata
import warnings
from collections import Counter
from decimal import Decimal
from typing import Any

import numpy as np

from ctrlfast._data.validation import host_labels

# A spreadsheet runs a cell that starts so as a formula, unless a quote stands before it.
_FORMULA = re.compile(r"'*[=+\-@\t\r]")
# 007 is a name, and not the number 7.
_NUMBER = re.compile(r"[-+]?(0|[1-9]\d{0,30})(\.\d*)?([eE][-+]?\d{1,3})?")


def as_spreadsheet_text(text: str) -> str:
    return f"'{text}" if _FORMULA.match(text) else text


def from_spreadsheet_text(text: str) -> str:
    return text[1:] if text[:1] == "'" and _FORMULA.match(text) else text


def from_text(cells: np.ndarray, source: str) -> np.ndarray:
    """The cells of a text file: integers if all are whole numbers, and otherwise strings."""
    distinct = {cell: unicodedata.normalize("NFC", cell or "").strip() for cell in set(cells)}
    numbers = {cell: Decimal(text) for cell, text in distinct.items() if _NUMBER.fullmatch(text)}
    words = {text for cell, text in distinct.items() if cell not in numbers}
    values: dict[Any, Any]
    if not words:
        values = {cell: int(x) if x == int(x) else float(x) for cell, x in numbers.items()}
    else:
        values = {cell: from_spreadsheet_text(text) for cell, text in distinct.items()}
        _warn_of_misspellings(Counter(map(values.__getitem__, cells)), source)
        if numbers and words <= {"NA", "N/A", "nan", "NaN", "null", "NULL"}:
            warnings.warn(
                f"{source} has the label {min(words)} among numbers, and it is taken as a class: "
                "remove those rows if their labels are missing",
                stacklevel=1,
            )
    return cleaned(np.array([values[cell] for cell in cells], object), source)


def _warn_of_misspellings(counts: Counter[str], source: str) -> None:
    """Point out a rare label that differs from a common one only in case, width or a period."""
    commonest: dict[str, str] = {}
    for label, count in counts.most_common():
        plain = unicodedata.normalize("NFKC", label).casefold().rstrip(".")
        usual = commonest.setdefault(plain, label)
        if 5 * count <= counts[usual]:
            warnings.warn(
                f"{source} has both {usual!r} and {label!r}, which are taken as two classes",
                stacklevel=1,
            )


def cleaned(y: np.ndarray, source: str) -> np.ndarray:
    """A vector of labels, with whole floats as integers and no blanks at the end of strings."""
    if y.dtype == object:
        for index, label in enumerate(y):
            if label is None:
                raise _missing(source, index)
        y = np.array(y.tolist()) if float in map(type, y) else host_labels(y)
    if y.dtype.kind in "SUO":
        # MATLAB pads the rows of a character matrix with blanks.
        y = np.strings.rstrip(np.strings.decode(y) if y.dtype.kind == "S" else y.astype(str), " ")
        if (empty := y == "").any():
            raise _missing(source, int(empty.argmax()))
    elif y.dtype.kind == "f":
        whole = (abs(y) < np.float64(2**63)) & (y == np.round(y))
        if not whole.all():
            row = int(whole.argmin())
            raise ValueError(
                f"{source} has the label {y[row]} at index {row}: use whole numbers or strings"
            )
        return y.astype(np.int64)
    elif y.dtype.kind not in "biu":
        raise ValueError(f"{source} holds {y.dtype}, and labels are whole numbers or strings")
    return y


def _missing(source: str, index: int) -> ValueError:
    return ValueError(
        f"{source} has a missing label in sample {index + 1}: fill it in, or remove it"
    )
