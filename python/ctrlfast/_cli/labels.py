"""Labels as files hold them, turned into integers or strings."""

import re
import unicodedata
import warnings
from collections import Counter
from decimal import Decimal
from typing import Any

import numpy as np

from ctrlfast._cli.formats import sample_at
from ctrlfast._cli.formats.columns import from_spreadsheet_text
from ctrlfast._data.validation import host_labels

# 007 is a name, and not the number 7.
_NUMBER = re.compile(r"[-+]?(0|[1-9]\d{0,30})(\.\d*)?([eE][-+]?\d{1,3})?")
_MISSING = {"NA", "N/A", "nan", "NaN", "null", "NULL"}


def from_text(cells: Any, source: str, classes: Any) -> np.ndarray:
    """The cells of a text file: numbers if all are, unless a model has `classes` that are text."""
    texts = {cell: _normal(cell) for cell in set(cells)}
    words = {text for text in texts.values() if not _NUMBER.fullmatch(text)}
    if words and words <= _MISSING and words != {*texts.values()}:
        warnings.warn(
            f"{source} has the label {min(words)} among numbers, and it is taken as a class: "
            "remove those rows if their labels are missing"
        )
    convert = from_spreadsheet_text if words or _is_text(classes) else _meaning
    values = {cell: convert(text) for cell, text in texts.items()}
    labels = list(map(values.get, cells))
    _warn_of_misspellings(Counter(labels), source)
    return np.array(labels, object)


def as_classes(y: np.ndarray, classes: np.ndarray, source: str) -> np.ndarray:
    """Labels in the type and spelling of a model's `classes`: 1, 1.0 and "1" are one class."""
    known = {key(str(label)): label for key in (_meaning, str) for label in classes.tolist()}
    found = {label: known.get(str(label), known.get(_meaning(str(label)))) for label in set(y)}
    new = {label: str(label) for label, match in found.items() if match is None}
    new = new if _is_text(classes) else {label: _meaning(text) for label, text in new.items()}
    if new:
        example = min(new.values(), key=lambda label: (not isinstance(label, str), label))
        fault = f"the model was not fitted on {len(new)} of these classes, such as {example!r}"
        if isinstance(example, str) and not _is_text(classes):
            raise ValueError(f"{fault} in {source}: its classes are numbers")
        warnings.warn(fault)
    return np.array(list(map((found | new).get, y)))


def _is_text(classes: np.ndarray | None) -> bool:
    return classes is not None and classes.dtype.kind in "OU"


def _normal(text: str) -> str:
    return unicodedata.normalize("NFC", text).strip()


def _meaning(text: str) -> Any:
    """The number or truth value that a label spells, or else its text."""
    if not _NUMBER.fullmatch(text := _normal(text)):
        return {"true": True, "false": False}.get(text.lower(), text)
    return int(number) if (number := Decimal(text)) == int(number) else float(number)


def _warn_of_misspellings(counts: Counter, source: str) -> None:
    """Point out a rare label that differs from a common one only in case, width or a period."""
    commonest: dict[str, Any] = {}
    for label, count in counts.most_common():
        plain = unicodedata.normalize("NFKC", str(label)).casefold().rstrip(".")
        usual = commonest.setdefault(plain, label)
        if 5 * count <= counts[usual]:
            warnings.warn(f"{source} has both {usual!r} and {label!r}, taken as two classes")


def cleaned(y: np.ndarray, source: str, lines: Any = ()) -> np.ndarray:
    """A vector of labels, with whole floats as integers and no blanks at the end of strings."""
    types = set(map(type, y)) if y.dtype == object else set()
    if type(None) in types:
        y = np.array(["" if label is None else str(label) for label in y])
    elif types:
        y = np.array(y.tolist()) if types & {float, str} else host_labels(y)
    if y.dtype.kind in "SUO":
        # MATLAB pads the rows of a character matrix with blanks.
        y = np.strings.rstrip(np.strings.decode(y) if y.dtype.kind == "S" else y.astype(str), " ")
        if (empty := y == "").any():
            where = sample_at(int(empty.argmax()), lines)
            raise ValueError(f"{source} has a missing label in {where}: fill it in, or remove it")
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
