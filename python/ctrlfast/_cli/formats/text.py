"""Tables in text: CSV, TSV, aligned columns and word vectors.

Each record becomes one line without quotes, under the number of its line in the file. It is then
either parsed by Arrow as one row, or named in a warning or an error.
"""

import argparse
import re
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from ctrlfast._cli.formats import Data, Refusal, columns, dialect, library, listed, reading
from ctrlfast._cli.formats.columns import from_spreadsheet_text, is_index, is_number
from ctrlfast._data.vectors import is_vector
from ctrlfast._util.memory import check_memory

# The usual separator of each kind of file.
SEPARATORS = {".csv": ",", ".data": ",", ".tsv": "\t", ".txt": "\t", ".dat": "\t", ".vec": " "}
_COMPRESSED = (".gz", ".bz2", ".zst")
# Control characters that stand in for a carriage return, a line feed and a separator in quotes.
_HIDDEN = b"\x1d\x1e\x1f"
_EMPTY = b"\x1c"  # stands for "" between spaces
_HIDDEN_NUMBER = re.compile(rb"[\x1d-\x1f] *(?:\[|[-+.\d][-+.,\deE]* *[\x1d-\x1f])")
# A first line such as `the<tab>0.1 0.2 0.3`, where spaces alone would join 0.1 to the word.
_KEYED_VECTOR = re.compile(rb"[^\s,;|]+([,;\t|])(?:[-+.\deE]+ ){2,}[-+.\deE]+ ?\r?\n")
_ENCODING = "name its encoding, as in --encoding cp1252 or --encoding utf-16"
_TITLE = "skip a title above the header with --skip-rows N"
# These methods of bytes, for a whole vector of lines in one call.
_count, _strip = np.frompyfunc(bytes.count, 2, 1), np.frompyfunc(bytes.strip, 2, 1)


def text_suffix(path: Path) -> str:
    """The suffix of a text file, which may stand before that of a compression, or else ''."""
    suffix = (Path(path.stem) if path.suffix in _COMPRESSED else path).suffix.lower()
    return suffix if suffix in SEPARATORS and not path.is_dir() else ""


def read_table(path: Path, args: argparse.Namespace, wanted: list[str]) -> Data:
    text = _Text(path, args)
    first, asked = text.first, {args.label, *args.drop, *args.keep, *wanted}
    if first[0] not in asked:
        first[0] = first[0].removeprefix("# ")  # as numpy.savetxt writes a header
    numbers = [c for c in first if is_number(c.replace(args.decimal, ".")) or is_vector(c)]
    mostly_numbers = 2 * len(numbers) > len(first)
    # pandas names the columns of an array 0, 1, 2 and so on.
    count = mostly_numbers and numbers == list(map(str, range(len(numbers))))
    # The first line is the header if the user or the model names a column in it.
    known = asked & {*first} - {*numbers} or (wanted and {*wanted} <= {*first})
    # To the sniffer, one word above numbers makes a header, even in a column of notes.
    sniffed = text.sniffed_header and not mostly_numbers
    guess = bool(known or sniffed or text.header_in_title or count or is_index(first[0]))
    header, top = guess if args.header is None else args.header, text.numbers[:1]
    names, named = text.take_header() if header else text.positions(), header and not count
    label, kept, features = columns.pick(names, args, wanted if named else [])
    cells = text.parse(features, [*label, *kept])
    rows, feature_names = columns.matrix({names[i]: cells[i] for i in features}, text.numbers)
    # Above whole numbers, 0, 1, 2 could as well be a sample.
    doubtful = {*numbers} if not count or rows.dtype != float else set()
    in_doubt = not header or 2 * sum(first[i] in doubtful for i in features) >= len(features)
    if in_doubt and args.header is None and not (known or text.counted):
        role = "the header" if header else "a sample"
        text.warn(top, f"holds numbers, and is taken as {role}: add --header or --no-header")
    texts = {names[i]: list(map(from_spreadsheet_text, cells[i])) for i in kept}
    return Data(rows, cells[label[0]] if label else None, feature_names, named, texts, text.numbers)


def read_column(path: Path, name: str | None, args: argparse.Namespace) -> Any:
    """The column `name` under its header. With no name, the only column or row, from the top."""
    if name is None and text_suffix(path) == ".txt":
        cells = [_decoded(line) for line in _contents(path, args).splitlines() if line.strip()]
        return cells[0].replace(",", " ").split() if len(cells) == 1 else cells
    text = _Text(path, args, spaces=name is not None)
    if name is None and len(text.lines) == 1:
        return text.first
    column = columns.of_labels(text.first if name is None else text.take_header(), name, path)
    return text.parse([], [column])[column]


def _contents(path: Path, args: argparse.Namespace) -> bytes:
    """The file in UTF-8, below the lines of --skip-rows. A bad byte matters only if it is used."""
    with reading(path, opening=True):
        packed = path.suffix in _COMPRESSED
        data = library("pyarrow", path).input_stream(path).read() if packed else path.read_bytes()
    # Excel and PowerShell write UTF-16 with a byte-order mark.
    encoding = args.encoding or ("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8")
    if encoding != "utf-8":
        data = data.decode(encoding, "surrogateescape").encode("utf-8", "surrogateescape")
    if b"\0" in data[:64].partition(b"\n")[0]:
        raise Refusal(f"it is not {encoding} text: {_ENCODING}")
    skipped = re.match(rb"(?:\xef\xbb\xbf)*(?:[^\r\n]*(?:\r\n?|\n)){0,%d}" % args.skip_rows, data)
    return data.removeprefix(skipped[0] if skipped else b"")


def _decoded(cell: bytes) -> str:
    try:
        return cell.decode()
    except UnicodeError as error:
        raise Refusal(f"{cell[:40]!r} is no text in this encoding: {_ENCODING}") from error


class _Text:
    """A table's records as `lines`, their `numbers` in the file, and the cells of the `first`."""

    def __init__(self, path: Path, args: argparse.Namespace, spaces: bool = True) -> None:
        check_memory(3 * path.stat().st_size, f"reading {path}", "save it as Parquet")
        self.path, self.args, data = path, args, dialect.unpadded(_contents(path, args))
        if (key := _KEYED_VECTOR.match(data)) and not args.sep and key[1] != args.decimal.encode():
            data = data.replace(key[1], b" ")
        usual = SEPARATORS[text_suffix(path)]
        tried = ["", " ", usual] if spaces else ["", usual]
        found = dialect.sniff(data, [args.sep] if args.sep else tried, args.decimal, path)
        self.sep, self.width = found.sep.encode(), len(found.numeric)
        self.sniffed_header, self.header_in_title = found.header, False
        self._hide = bytes.maketrans(b"\r\n" + self.sep, _HIDDEN)
        self._show = bytes.maketrans(_HIDDEN, b"\r\n" + self.sep)
        # In word2vec's and GloVe's files a word stands before each vector, and may be a quote.
        self.words = self.sep == b" " and found.numeric == [False] + [True] * (self.width - 1)
        if args.quotes and b'"' in data:
            data = dialect.quoted_cell(found.sep, runs=True).sub(self._unquoted, data)
        self._split(data)
        # word2vec's first line gives the size of the matrix.
        size = b"%d %d" % (len(self.lines) - 1, self.width - 1)
        self.counted = found.title_lines == 1 and self.lines[0] == size
        if self.counted:
            self._keep(slice(1, None))
        elif found.title_lines:
            self._leave_out_title(found.title_lines)
        self.first = [cell.strip() for cell in self._cells(self.lines[0].split(self.sep))]
        self._check_widths()
        if b"\x1d" in data or b"\x1e" in data:
            stray = [any(map(self._hides_records, line.split(self.sep))) for line in self.lines]
            fault = "opens a quote that runs over further records"
            self.warn(self.numbers[stray], f"{fault}: if it is a stray one, add --no-quotes")

    def _unquoted(self, match: re.Match[bytes]) -> bytes:
        if match.lastgroup == "run":
            return match[0].replace(b'"', b"")
        quote = b'\\"' if match.lastgroup == "escaped" else b'""'
        cell = match[match.lastgroup or 0].replace(quote, b'"').translate(self._hide)
        if self.words and self._hides_records(cell):
            return match[0]
        return cell or _EMPTY * (self.sep == b" ")

    def _hides_records(self, cell: bytes) -> bool:
        """Whether a cell that was quoted has several lines, a row's separators and a feature."""
        lines = (0x1D in cell or 0x1E in cell) and not re.fullmatch(rb"\[[^][]*\]", cell)
        return bool(lines and cell.count(b"\x1f") >= self.width - 1 and _HIDDEN_NUMBER.search(cell))

    def _split(self, data: bytes) -> None:
        """Set `lines` to the records that hold values."""
        self.lines = lines = np.array(data.splitlines(), object)
        heights = np.ones(len(lines), int) + (_count(lines, b"\x1e") if b"\x1e" in data else 0)
        self.numbers = self.args.skip_rows + 1 + heights.cumsum() - heights
        # A blank line is a record only in a table of one column.
        records = (lines != b"") | (self.width == 1)
        if self.sep == b" ":
            aligned = _count(lines, b" ") != self.width - 1
            lines[aligned] = list(map(dialect.squeezed, lines[aligned]))
        empty = _strip(lines, dialect.BLANK + self.sep) == b""
        self.warn(self.numbers[empty & records], "holds no values, and gives no row")
        self._keep(~empty)

    def _keep(self, which: np.ndarray | slice, fault: str = "it holds no rows") -> None:
        self.lines, self.numbers = self.lines[which], self.numbers[which]
        if not len(self.lines):
            raise Refusal(fault)

    def _cells(self, raw: Iterable[bytes]) -> list[str]:
        return [_decoded(cell.translate(self._show, _EMPTY)) for cell in raw]

    def warn(self, numbers: Any, fault: str) -> None:
        which = "line" if len(numbers) == 1 else f"each of the {len(numbers)} lines"
        if len(numbers):
            warnings.warn(f"{which} {listed(numbers)} of {self.path} {fault}")

    def _leave_out_title(self, skipped: int) -> None:
        """Leave out the lines that the sniffer has `skipped`, but for a header among them."""
        if not self.sniffed_header and self.args.header is not False:
            self.lines[skipped - 1] = self._as_header(self.lines[skipped - 1], self.lines[skipped:])
        whole = _count(self.lines[:skipped], self.sep) == self.width - 1
        if self.sep == b" ":  # a comment, as Octave writes several, may have any number of words
            whole[:-1] &= _count(self.lines[: skipped - 1], b"# ") == 0
        self.header_in_title = whole.any()
        title = self.numbers[: whole.argmax() if whole.any() else skipped]
        confirm = f"--skip-rows {max(title, default=0)} confirms that"
        self.warn(title, f"is a title ({confirm}), and gives no row")
        self._keep(slice(len(title), None))

    def _as_header(self, line: bytes, below: np.ndarray) -> bytes:
        """The line with a cell for each column, if it is a header with one too many or too few."""
        width = 1 + line.count(self.sep)
        if line.startswith(b"#") or not width == self.width - 1 > 1:
            return line if width == self.width else line.removeprefix(b"# ")
        # R writes no name above its row names, which all differ.
        names = {row.partition(self.sep)[0] for row in below}
        fractions = any(map(re.compile(rb" *-?\d*[.,]\d+\S*").fullmatch, names))
        return self.sep + line if len(names) == len(below) and not fractions else line

    def _check_widths(self) -> None:
        widths = 1 + _count(self.lines, self.sep)
        odd = widths != widths[0]
        for row in np.flatnonzero(odd):
            if not self.lines[row].startswith(b"#"):
                raise Refusal(
                    f"line {self.numbers[row]} has {widths[row]} cells between "
                    f"{self.sep.decode()!r}, and line {self.numbers[0]} has {widths[0]}: correct "
                    f"it, name the separator with --sep, {_TITLE}, or take stray quotes as text "
                    "with --no-quotes"
                )
        self.warn(self.numbers[odd], "is a comment, and gives no row")
        self._keep(~odd)

    def positions(self) -> list[str]:
        """The names of the columns of a table with no header.

        The words of word vectors and empty last columns get none, so that they are no features.
        """
        starts = [line.partition(self.sep)[0] for line in self.lines[:30]]
        numbers = sum(is_number(start.decode("latin-1")) for start in starts)
        words = self.counted or (self.words and 2 * numbers < len(starts))
        names = ["" if words else "0", *map(str, range(1, len(self.first)))]
        empty = 0
        while all(line.endswith(self.sep * (empty + 1)) for line in self.lines):
            empty += 1
        return names[: len(names) - empty] + [""] * empty

    def take_header(self) -> list[str]:
        """The names in the first line, which is then no longer a record."""
        self._keep(slice(1, None), "it holds no rows below its header")
        for i, cell in enumerate(self.lines[0].split(self.sep)):
            is_label = self.args.label in (str(i), str(i - len(self.first)))
            if i and cell.strip() and not (self.first[i] or is_label):
                raise Refusal(f"column {i} has values and no name: name it, or {_TITLE}")
        return list(map(from_spreadsheet_text, self.first))

    def parse(self, numeric: list[int], textual: list[int]) -> dict[int, np.ndarray]:
        """The columns at these positions. A `numeric` one is text if a cell of it is no number."""
        pa, csv = library("pyarrow", self.path), library("pyarrow.csv", self.path)
        names = list(map(str, range(len(self.first))))
        block = max(2**22, 2**10 * len(self.first), 2 * max(map(len, self.lines)))
        table = csv.read_csv(
            pa.py_buffer(b"\n".join([*self.lines, b""])),
            csv.ReadOptions(column_names=names, block_size=block, use_threads=False),
            csv.ParseOptions(delimiter=self.sep.decode(), quote_char=False),
            csv.ConvertOptions(
                include_columns=list(map(str, {*numeric, *textual})),
                column_types={str(i): pa.binary() for i in textual},
                null_values=[""],
                decimal_point=self.args.decimal.encode().translate(self._hide).decode(),
            ),
        )
        return {int(name): self._values(table[name]) for name in table.column_names}

    def _values(self, column: Any) -> np.ndarray:
        if column.type not in ("string", "binary"):
            return column.to_numpy()
        # Labels repeat, and each distinct text is decoded once.
        texts = column.cast("large_binary").combine_chunks().dictionary_encode()
        return np.array(self._cells(texts.dictionary.to_pylist()), object)[texts.indices]
