"""Which columns of an Arrow table are features and labels, and their values."""

import fnmatch
import re
import shlex
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ctrlfast._arrays import Array
from ctrlfast._cli.formats import Refusal

# What pandas and R call the index that they save, and what pandas calls it after reading it back.
_INDEX = re.compile(r"|Unnamed: \d+(\.\d+)?|__index_level_\d+__|__null_dask_index__")
_MISSING = {"na", "n/a", "#n/a", "nan", "null", "none", "?", "-"}


class Table(NamedTuple):
    rows: Array
    names: list[str] | None  # of the features, if the file names each one
    labels: np.ndarray | None


@dataclass(frozen=True)
class Choice:
    """The columns that the user asked for, and those that a fitted model takes."""

    label: str | None = None
    drop: Sequence[str] = ()
    features: Sequence[str] | None = None

    def label_index(self, names: list[str]) -> int | None:
        if self.label is None:
            return None
        found = _matches(self.label, names, "--label")
        if len(found) > 1:
            raise Refusal(f"--label {self.label} fits {len(found)} columns: name one")
        return found[0]

    def feature_indices(self, names: list[str], named: bool) -> list[int]:
        left_out = {i for pattern in self.drop for i in _matches(pattern, names, "--drop")}
        left_out.add(self.label_index(names))  # type: ignore[arg-type]
        kept = [i for i in range(len(names)) if i not in left_out]
        by_name = self.features is not None and named
        if not by_name:
            kept = [i for i in kept if not is_index(names[i])]
        if by_name:
            kept = [i for i in kept if names[i] in set(self.features or ())]
        twice = [name for name, count in Counter(names[i] for i in kept).items() if count > 1]
        if twice:
            raise Refusal(f"several columns are named {twice[0]!r}: rename them, or use --drop")
        if by_name:
            position = {names[i]: i for i in kept}
            if absent := [name for name in self.features or () if name not in position]:
                raise Refusal(
                    f"it lacks {len(absent)} of the columns that the model was fitted on: "
                    f"{listed(absent)}. It has {listed(names)}"
                )
            return [position[name] for name in self.features or ()]
        if not kept:
            raise Refusal(f"no column is left for the features. It has {listed(names)}")
        return kept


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
        raise Refusal(f"{option} {pattern} names no column. It has {listed(names)}")
    return found


def listed(names: Sequence[str]) -> str:
    shown = [name[:40] for name in names]
    return ", ".join(shown if len(shown) <= 12 else [*shown[:6], "…", *shown[-6:]])


def is_number(text: str) -> bool:
    try:
        float(text)
    except ValueError:
        return False
    return True


def is_list(column_type: Any) -> bool:
    return hasattr(column_type, "value_field")


def matrix(columns: Sequence[Any], names: Sequence[str], first_row: int = 0) -> np.ndarray:
    """Columns side by side. One that holds a list in each row gives several features."""
    parts = [_values(column, name, first_row) for column, name in zip(columns, names, strict=True)]
    # Gathering into rows of the transpose writes each column's values consecutively.
    return np.concatenate([part.T for part in parts]).T


def _values(column: Any, name: str, first_row: int) -> np.ndarray:
    import pyarrow as pa
    import pyarrow.compute as pc

    n_rows, width = len(column), 1

    def refusal(index: Any, fault: str, remedy: str) -> Refusal:
        sample = first_row + int(index) // width + 1
        return Refusal(f"column {name!r} {fault} in sample {sample}: {remedy}")

    drop = f"leave the column out with --drop {shlex.quote(name)}"
    if is_list(column.type):
        lengths = pc.list_value_length(column).fill_null(0).to_numpy()
        if not lengths[0] or (lengths != lengths[0]).any():
            uneven = ((lengths != lengths[0]) | (lengths == 0)).argmax()
            raise refusal(uneven, "has a missing list, or one of another length,", drop)
        column, width = pc.list_flatten(column), int(lengths[0])
    if column.type.num_fields or pa.types.is_temporal(column.type):
        raise Refusal(f"column {name!r} holds {column.type}, not numbers: {drop}")
    if not (pa.types.is_integer(column.type) or pa.types.is_floating(column.type)):
        if pa.types.is_binary(column.type):
            raise Refusal(f"column {name!r} holds bytes that are not text: {drop}")
        if not pa.types.is_boolean(column.type):
            column = pc.utf8_trim_whitespace(column.cast(pa.string()))
        try:
            column = column.cast(pa.uint8() if pa.types.is_boolean(column.type) else pa.float64())
        except pa.ArrowInvalid:
            texts = column.to_pylist()
            index = next((i for i, text in enumerate(texts) if text and not is_number(text)), None)
            index = texts.index("") if index is None and "" in texts else index or 0
            among_numbers = any(is_number(text or "") for text in texts[:100])
            raise refusal(index, *_advice(texts[index] or "", among_numbers, name, drop)) from None
    values = column.to_numpy(zero_copy_only=False)  # a null becomes NaN
    if not (finite := np.isfinite(values)).all():
        raise refusal(finite.argmin(), "has a missing or infinite value", f"fill it in, or {drop}")
    return values.reshape(n_rows, width)


def _advice(text: str, among_numbers: bool, name: str, drop: str) -> tuple[str, str]:
    """The fault that a cell's text shows, and its remedy."""
    if not text or text.lower() in _MISSING:
        return f"has a missing value ({text!r})", f"fill it in, remove that row, or {drop}"
    if is_number(text.replace(",", ".")):
        remedy = "if that is a decimal comma, add --decimal , and if not, remove the commas"
    elif text == name:
        remedy = "remove that second header"
    elif re.search(r"\d[;\t|]-?\d", text):
        remedy = "name the separator of the columns with --sep"
    elif among_numbers or re.fullmatch(r"[\W\d]*\d[\W\d]*", text):
        remedy = f"write a plain number, with no thousands separator, unit or bracket, or {drop}"
    else:
        remedy = f"features are numbers. Use --label {shlex.quote(name)}, or {drop}"
    return f"has the text {text[:40]!r}", remedy
