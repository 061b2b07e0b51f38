"""Tables in text: CSV, TSV, aligned columns and word vectors.

Each record becomes one line without quotes, under the number of its line in the file. It is then
either parsed by Arrow as one row, or named in a warning or an error.
"""

import argparse
import re
import warnings
from collections.abc import Iterable
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from ctrlfast._cli.formats import Refusal, from_spreadsheet_text, library, listed, reading
from ctrlfast._cli.formats.columns import Choice, Table, is_index, is_number, matrix
from ctrlfast._cli.formats.dialect import BLANK, quoted_cell, sniff, squeezed
from ctrlfast._data.vectors import is_vector
from ctrlfast._util.memory import check_memory

# The usual separator of each kind of file.
SEPARATORS = {".csv": ",", ".tsv": "\t", ".txt": "\t", ".dat": "\t", ".vec": " "}
_COMPRESSED = (".gz", ".bz2", ".zst")
# Control characters that stand in for a carriage return, a line feed and a separator in quotes.
_HIDDEN = b"\x1d\x1e\x1f"
_EMPTY = b"\x1c"  # stands for "" between spaces
_HIDDEN_NUMBER = re.compile(rb"[\x1d-\x1f] *(?:\[|[-+.\d][-+.,\deE]* *[\x1d-\x1f])")
_ENCODING = "name its encoding, as in --encoding cp1252 or --encoding utf-16"
_TITLE = "skip a title above the header with --skip-rows N"


def text_suffix(path: Path) -> str:
    """The suffix of a text file, which may stand before that of a compression, or else ''."""
    suffix = (Path(path.stem) if path.suffix in _COMPRESSED else path).suffix.lower()
    return suffix if suffix in SEPARATORS and not path.is_dir() else ""


def read_table(path: Path, choice: Choice, args: argparse.Namespace) -> Table:
    text = _Text(path, args)
    first, asked = text.first, {choice.label, *choice.drop, *choice.keep, *choice.features}
    if first[0] not in asked:
        first[0] = first[0].removeprefix("# ")  # as numpy.savetxt writes a header
    numbers = [c for c in first if is_number(c.replace(args.decimal, ".")) or is_vector(c)]
    # pandas names the columns of an array 0, 1, 2 and so on.
    count = 2 * len(numbers) > len(first) and numbers == list(map(str, range(len(numbers))))
    # The first line is the header if the user or the model names a column in it.
    known = asked & {*first} - {*numbers} or (choice.features and {*choice.features} <= {*first})
    header = args.header
    if header is None:
        header = bool(known or text.header or count or is_index(first[0]))
    names, named = text.names(header), header and not count
    label, kept, features = choice.pick(names, named)
    columns = text.parse(features, [*label, *kept])
    rows, feature_names = matrix([(names[i], columns[i]) for i in features], list(text.lines))
    # Above whole numbers, 0, 1, 2 could as well be a sample.
    doubtful = {*numbers} if not count or rows.dtype != float else set()
    in_doubt = not header or 2 * sum(first[i] in doubtful for i in features) >= len(features)
    if in_doubt and args.header is None and not (known or text.counted):
        role = "the header" if header else "a sample"
        text.warn([text.top], f"holds numbers, and is taken as {role}: add --header or --no-header")
    texts = {names[i]: list(map(from_spreadsheet_text, columns[i])) for i in kept}
    labels = columns[label[0]] if label else None
    return Table(rows, feature_names, named, labels, texts, list(text.lines))


def read_column(path: Path, name: str | None, args: argparse.Namespace) -> Any:
    """The column `name` under its header. With no name, the only column or row, from the top."""
    if name is None and text_suffix(path) == ".txt":
        cells = [_decoded(line) for line in _contents(path, args).splitlines() if line.strip()]
        return cells[0].replace(",", " ").split() if len(cells) == 1 else cells
    text = _Text(path, args, spaces=name is not None)
    if name is None and len(text.lines) == 1:
        return text.first
    found = Choice(name).label_index(text.first if name is None else text.names(header=True))
    if len(found := found or [i for i, cell in enumerate(text.first) if not is_index(cell)]) != 1:
        raise Refusal(f"it has {listed(text.first)}: name the labels as {path}:COLUMN")
    return text.parse([], found)[found[0]]


def _contents(path: Path, args: argparse.Namespace) -> bytes:
    """The file in UTF-8, below the lines of --skip-rows. A bad byte matters only if it is used."""
    with reading(path, opening=True):
        packed = path.suffix in _COMPRESSED
        data = library("pyarrow", path).input_stream(path).read() if packed else path.read_bytes()
    data = data.decode(args.encoding, "surrogateescape").encode("utf-8", "surrogateescape")
    if b"\0" in data[:64].partition(b"\n")[0]:
        raise Refusal(f"it is not {args.encoding} text: {_ENCODING}")
    skipped = rb"\A(?:\xef\xbb\xbf)*(?:[^\r\n]*(?:\r\n?|\n)){0,%d}" % args.skip_rows
    return re.sub(skipped, b"", data, count=1)


def _decoded(cell: bytes) -> str:
    try:
        return cell.decode()
    except UnicodeError as error:
        raise Refusal(f"{cell[:40]!r} is no text in this encoding: {_ENCODING}") from error


class _Text:
    """A table's records as `lines`, by their line numbers, and the cells of the `first` one."""

    def __init__(self, path: Path, args: argparse.Namespace, spaces: bool = True) -> None:
        check_memory(3 * path.stat().st_size, f"reading {path}", "save it as Parquet")
        self.path, self.args, data = path, args, _contents(path, args)
        usual = SEPARATORS[text_suffix(path)]
        tried = ["", " ", usual] if spaces else ["", usual]
        found = sniff(data, [args.sep] if args.sep else tried, args.decimal, path)
        self.sep, self.header = found.sep.encode(), found.header
        self.width = width = len(found.numeric)
        self._hide = bytes.maketrans(b"\r\n" + self.sep, _HIDDEN)
        self._show = bytes.maketrans(_HIDDEN, b"\r\n" + self.sep)
        # In word2vec's and GloVe's files a word stands before each vector, and may be a quote.
        self.words = self.sep == b" " and found.numeric == [False] + [True] * (width - 1)
        if args.quotes:
            data = quoted_cell(found.sep).sub(self._unquoted, data)
        self.lines: dict[int, bytes] = {}
        number = args.skip_rows + 1
        for line in data.splitlines():
            aligned = self.sep == b" " and self._width(line) != width
            if line or width == 1:  # only then is a blank line a record
                self.lines[number] = squeezed(line) if aligned else line
            number += 1 + line.count(0x1E)
        empty = [n for n, line in self.lines.items() if not line.strip(BLANK + self.sep)]
        self._leave_out(empty, "holds no values")
        if not self.lines:
            raise Refusal("it holds no rows")
        self._leave_out_title(list(self.lines)[: found.title_lines], width)
        self.top = next(iter(self.lines))
        self.first = [cell.strip() for cell in self._cells(self.lines[self.top].split(self.sep))]
        self._check_widths()

    def _unquoted(self, match: re.Match[bytes]) -> bytes:
        cell = match[match.lastindex or 0].replace(b'\\"' if match.lastindex == 2 else b'""', b'"')
        cell = cell.translate(self._hide) or _EMPTY * (self.sep == b" ")
        return match[0] if self.words and self._hides_records(cell) else cell

    def _hides_records(self, cell: bytes) -> bool:
        """Whether a cell that was quoted has several lines, a row's separators and a feature."""
        lines = re.search(rb"[\x1d\x1e]", cell) and not re.fullmatch(rb"\[[^][]*\]", cell)
        return bool(lines and cell.count(b"\x1f") >= self.width - 1 and _HIDDEN_NUMBER.search(cell))

    def _cells(self, raw: Iterable[bytes]) -> list[str]:
        return [_decoded(cell.translate(self._show, _EMPTY)) for cell in raw]

    def _width(self, line: bytes) -> int:
        return 1 + line.count(self.sep)

    def warn(self, numbers: list[int], fault: str) -> None:
        which = "line" if len(numbers) == 1 else f"each of the {len(numbers)} lines"
        if numbers:
            warnings.warn(f"{which} {listed(numbers)} of {self.path} {fault}", stacklevel=1)

    def _leave_out(self, numbers: list[int], reason: str) -> None:
        self.warn(numbers, f"{reason}, and gives no row")
        for number in numbers:
            del self.lines[number]

    def _leave_out_title(self, title: list[int], width: int) -> None:
        """Leave out the lines that the sniffer skips, but for a header among them."""
        above, *below = list(self.lines.values())[max(len(title) - 1, 0) :]
        self.counted = bool(title) and above == b"%d %d" % (len(below), width - 1)
        if self.counted:  # word2vec's first line gives the size of the matrix
            del self.lines[title.pop()]
        elif title and not self.header and self.args.header is not False:
            self.lines[title[-1]] = self._as_header(above, below, width)
        widths = [self._width(self.lines[n]) for n in title]
        self.header = self.header or width in widths
        title = title[: [*widths, width].index(width)]
        self._leave_out(title, f"is a title (--skip-rows {max(title, default=0)} confirms that)")

    def _as_header(self, line: bytes, below: list[bytes], width: int) -> bytes:
        """The line with a cell for each column, if it is a header with one too many or too few."""
        if line.startswith(b"#") or not self._width(line) == width - 1 > 1:
            return line if self._width(line) == width else line.removeprefix(b"# ")
        # R writes no name above its row names, which all differ.
        names = {row.partition(self.sep)[0] for row in below}
        fractions = any(re.fullmatch(rb" *-?\d*[.,]\d+\S*", name) for name in names)
        return self.sep + line if len(names) == len(below) and not fractions else line

    def _check_widths(self) -> None:
        width = len(self.first)
        odd = [n for n, line in self.lines.items() if self._width(line) != width]
        if ragged := [n for n in odd if not self.lines[n].startswith(b"#")]:
            raise Refusal(
                f"line {ragged[0]} has {self._width(self.lines[ragged[0]])} cells between "
                f"{self.sep.decode()!r}, and line {self.top} has {width}: correct it, name the "
                f"separator with --sep, {_TITLE}, or take stray quotes as text with --no-quotes"
            )
        self._leave_out(odd, "is a comment")
        long = ((n, s.split(self.sep)) for n, s in self.lines.items() if 0x1E in s or 0x1D in s)
        self.warn(
            [n for n, cells in long if any(map(self._hides_records, cells))],
            "opens a quote that runs over further records: if it is a stray one, add --no-quotes",
        )

    def names(self, header: bool) -> list[str]:
        """The names of the columns, or their positions. A header is then no longer a record.

        With no header, the words of word vectors and an empty last column get no name, which keeps
        them out of the features.
        """
        if not header:
            starts = [line.partition(self.sep)[0] for line in islice(self.lines.values(), 30)]
            numbers = sum(is_number(start.decode("latin-1")) for start in starts)
            words = self.counted or (self.words and 2 * numbers < len(starts))
            names = ["" if words else "0", *map(str, range(1, len(self.first)))]
            closed = all(line.endswith(self.sep) for line in self.lines.values())
            return [*names[:-1], ""] if closed else names
        del self.lines[self.top]
        if not self.lines:
            raise Refusal("it holds no rows below its header")
        for i, cell in enumerate(next(iter(self.lines.values())).split(self.sep)):
            is_label = self.args.label in (str(i), str(i - len(self.first)))
            if i and cell.strip() and not (self.first[i] or is_label):
                raise Refusal(f"column {i} has values and no name: name it, or {_TITLE}")
        return list(map(from_spreadsheet_text, self.first))

    def parse(self, numeric: list[int], textual: list[int]) -> dict[int, np.ndarray]:
        """The columns at these positions. A `numeric` one is text if a cell of it is no number."""
        pa, csv = library("pyarrow", self.path), library("pyarrow.csv", self.path)
        block = max(2**22, 2**10 * len(self.first), 2 * max(map(len, self.lines.values())))
        table = csv.read_csv(
            pa.py_buffer(b"\n".join([*self.lines.values(), b""])),
            csv.ReadOptions(column_names=list(map(str, range(len(self.first)))), block_size=block),
            csv.ParseOptions(delimiter=self.sep.decode(), quote_char=False),
            csv.ConvertOptions(
                include_columns=list(map(str, {*numeric, *textual})),
                column_types={str(i): pa.binary() for i in textual},
                null_values=[""],
                decimal_point=self.args.decimal.encode().translate(self._hide).decode(),
            ),
        )
        return {
            int(name): np.array(self._cells(column.cast(pa.binary()).to_pylist()), object)
            if column.type in (pa.string(), pa.binary())
            else column.to_numpy()
            for name, column in zip(table.column_names, table.columns, strict=True)
        }
