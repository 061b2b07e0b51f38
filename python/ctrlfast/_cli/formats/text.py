"""Tables in text: CSV, TSV and their kin. The csv module finds the separator, and Arrow parses."""

import contextlib
import csv
import functools
import io
import itertools
import re
import statistics
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

import numpy as np

from ctrlfast._cli.formats import Refusal, library, reading
from ctrlfast._cli.formats.columns import Choice, Table, is_index, is_number, matrix
from ctrlfast._cli.labels import from_spreadsheet_text
from ctrlfast._util.memory import check_memory

# The separators that each kind of file may have. The first is its usual one.
SEPARATORS = {".csv": ",;\t|", ".tsv": "\t,;|", ".txt": "\t,;| "}
COMPRESSED = (".gz", ".bz2", ".zst")
_HEAD_LINES = 30


@dataclass(frozen=True)
class Dialect:
    """How a table was written, as far as the user has said."""

    sep: str | None = None
    decimal: str = "."
    skip_rows: int = 0
    header: bool | None = None
    encoding: str = "utf-8"


def text_suffix(path: Path) -> str | None:
    """The suffix that makes `path` a text file, which may stand before that of a compression."""
    suffix = (Path(path.stem) if path.suffix in COMPRESSED else path).suffix.lower()
    return suffix if suffix in SEPARATORS else None


def read_table(path: Path, choice: Choice, dialect: Dialect) -> Table:
    check_memory(2 * path.stat().st_size, f"reading {path}", "save it as Parquet, which streams")
    with reading(path):
        sep, first, line = _head(path, dialect)
        header = _is_header(path, first, choice, dialect)
        names = list(map(from_spreadsheet_text, first) if header else map(str, range(len(first))))
        named = header and not _is_count(names, choice)
        label, features = choice.label_index(names), choice.feature_indices(names, named)
        skip = line if header else dialect.skip_rows
        table = _parse(path, dialect, sep, skip, len(names), as_text=[label])
        for i in range(1, len(names)):
            if not names[i] and table[i].null_count < len(table) and i != label:
                raise Refusal(
                    f"column {i} has values and no name: name it, or skip a title above the "
                    "header with --skip-rows N"
                )
        kept = [names[i] for i in features]
        rows = matrix([table[i] for i in features], kept)
        labels = None if label is None else _texts(table[label])
    return Table(rows, kept if named else None, labels)


def read_column(path: Path, name: str | None, dialect: Dialect) -> np.ndarray:
    """The column `name` under its header. With no name, the only column or row, from the top."""
    with reading(path):
        if name is None and text_suffix(path) == ".txt":
            with _opened(path, dialect) as file:
                lines = file.read().removeprefix("\ufeff").strip().split("\n")
            lines = [line for line in lines if line.strip()]
            return np.array(
                lines[0].replace(",", " ").split() if len(lines) == 1 else lines, object
            )
        sep, first, line = _head(path, dialect)
        skip = dialect.skip_rows if name is None else line
        table = _parse(path, dialect, sep, skip, len(first), as_text=list(range(len(first))))
        if name is not None:
            return _texts(table[Choice(name).label_index(first)])
        if len(table) == 1:
            return np.array(first, object)
        others = [i for i, cell in enumerate(first) if not is_index(cell)]
        if len(others) != 1:
            raise Refusal(f"it has {len(first)} columns: name that of the labels as {path}:COLUMN")
        return _texts(table[others[0]])


@contextlib.contextmanager
def _opened(path: Path, dialect: Dialect) -> Iterator[TextIO]:
    plain = path.suffix not in COMPRESSED
    raw = path.open("rb") if plain else library("pyarrow", path).input_stream(path)
    with raw, _decoding(dialect):
        yield io.TextIOWrapper(raw, dialect.encoding)


@contextlib.contextmanager
def _decoding(dialect: Dialect) -> Iterator[None]:
    try:
        yield
    except UnicodeError as error:
        raise _not_decoded(dialect) from error


def _not_decoded(dialect: Dialect) -> Refusal:
    return Refusal(
        f"it is not {dialect.encoding} text: name its encoding, as in --encoding cp1252 or "
        "--encoding utf-16"
    )


def _head(path: Path, dialect: Dialect) -> tuple[str, list[str], int]:
    """The separator, the cells of the first row that is not blank, and that row's line."""
    with _opened(path, dialect) as file:
        start = dialect.skip_rows
        lines = [
            line.removeprefix("\ufeff") for line in itertools.islice(file, start + _HEAD_LINES)
        ]
        lines = lines[start:]
    if lines and "\0" in lines[0]:
        raise _not_decoded(dialect)
    usual = SEPARATORS[text_suffix(path) or ".csv"]
    sep = dialect.sep or usual[0]
    if dialect.sep is None:
        # One column has no separator, and the sniffer finds none.
        with contextlib.suppress(csv.Error):
            sample = "".join(filter(_has_content, lines))
            sep = csv.Sniffer().sniff(sample, usual.replace(dialect.decimal, "")).delimiter
    reader = csv.reader(lines, delimiter=sep, skipinitialspace=sep != " ")
    rows = [([cell.strip() for cell in row], start + reader.line_num) for row in reader]
    rows = [(row, line) for row, line in rows if any(row)]
    if not rows:
        raise Refusal("it holds no rows")
    filled = [sum(map(bool, row)) for row, _ in rows]
    width = statistics.median_low(len(row) for row, _ in rows)
    whole = (
        2 * n >= max(filled) and len(row) >= width - 1
        for n, (row, _) in zip(filled, rows, strict=True)
    )
    if top := next((i for i, is_whole in enumerate(whole) if is_whole), 0):
        raise Refusal(
            f"line {rows[0][1]} has {filled[0]} of the {max(filled)} cells of later lines: if it "
            f"is a title above the header, add --skip-rows {rows[top][1] - 1}"
        )
    if max(filled) == 1 and len(rows) > 1 and re.search(r"\d[,;:\t| ]+-?\d+\.", rows[-1][0][0]):
        raise Refusal(
            f"no {sep!r} parts its cells: name the separator with --sep, and skip any title above "
            "the header with --skip-rows N"
        )
    return sep, *rows[0]


def _has_content(line: str) -> bool:
    return bool(line.strip(' \t\r\n,;|"\x1a'))


def _is_header(path: Path, first: list[str], choice: Choice, dialect: Dialect) -> bool:
    if dialect.header is not None:
        return dialect.header
    numbers = [is_number(cell.replace(dialect.decimal, ".")) for cell in first]
    words = {cell for cell, number in zip(first, numbers, strict=True) if not number}
    if 2 * sum(numbers) <= len(first) or _is_count(first, choice) or is_index(first[0]):
        return True
    if words & {choice.label, *choice.drop} or (choice.features and {*choice.features} <= {*first}):
        return True
    warnings.warn(
        f"the first row of {path} holds numbers, so it is taken as a sample: confirm that with "
        "--no-header, or pass --header",
        stacklevel=1,
    )
    return False


def _is_count(names: list[str], choice: Choice) -> bool:
    """Whether the columns are named 0, 1, 2 and so on, as pandas names those of an array."""
    numbers = [name for name in names if is_number(name)]
    return 2 * len(numbers) > len(names) and numbers == list(map(str, range(len(numbers))))


def _parse(path: Path, dialect: Dialect, sep: str, skip: int, width: int, as_text: list) -> Any:
    """The rows after the first `skip` lines that are not blank, as an Arrow table."""
    pa, pc, arrow_csv = (library(f"pyarrow{part}", path) for part in ("", ".compute", ".csv"))
    ragged = []

    def skip_if_blank(row: Any) -> str:
        if not _has_content(row.text):
            return "skip"
        ragged.append(row)
        return "error"

    try:
        with _decoding(dialect):
            table = arrow_csv.read_csv(
                path,
                arrow_csv.ReadOptions(
                    column_names=list(map(str, range(width))),
                    skip_rows=skip,
                    encoding=dialect.encoding,
                    block_size=max(2**22, 2**10 * width),
                    use_threads=False,  # only then does an error know its line
                ),
                arrow_csv.ParseOptions(
                    delimiter=sep, newlines_in_values=True, invalid_row_handler=skip_if_blank
                ),
                arrow_csv.ConvertOptions(
                    column_types={str(i): pa.string() for i in as_text if i is not None},
                    null_values=[""],
                    strings_can_be_null=True,
                    decimal_point=dialect.decimal,
                ),
            )
    except pa.ArrowInvalid as error:
        if not ragged:
            raise (_not_decoded(dialect) if "UTF8" in str(error) else Refusal(error)) from error
        raise Refusal(
            f"row {ragged[0].number} ({ragged[0].text[:40]!r}) has {ragged[0].actual_columns} "
            f"cells between {sep!r}, and the first has {width}: correct it, skip a title above "
            "the header with --skip-rows N, or name the separator with --sep"
        ) from error
    blank = functools.reduce(pc.and_, map(pc.is_null, table.columns))
    table = table.filter(pc.invert(blank)) if pc.any(blank).as_py() else table
    if not len(table):
        raise Refusal("it holds no rows below its header")
    return table


def _texts(column: Any) -> np.ndarray:
    return np.array(column.to_pylist(), object)
