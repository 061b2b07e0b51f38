"""How a text table is written. DuckDB's sniffer finds its separator, title and header.

The sniffer sees only a copy of the first records, in a temporary file. So a user's path is never
read as a pattern or as SQL, and neither compression nor encoding concerns it.
"""

import contextlib
import itertools
import re
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

from ctrlfast._cli.formats import library

# A record that has only these holds no values.
BLANK = b' \t,;|"\x1a'
_SAMPLE_RECORDS = 30
_OFFLINE = {"autoinstall_known_extensions": False, "autoload_known_extensions": False}
_SNIFF = """
    SELECT Delimiter, SkipRows, HasHeader, [c.type != 'VARCHAR' FOR c IN Columns]
    FROM sniff_csv($file, quote = '', escape = '', comment = '', max_line_size = $size,
        auto_type_candidates = ['BOOLEAN', 'DOUBLE'] {})
"""
_LIST = re.compile(rb'\[[^][\t\r\n;|"]*\]')
# To the sniffer 007 and +7 are text, and bytes beyond ASCII could be invalid.
_ODD = bytes(range(128, 256)) + b'\0"'
_PLAIN = bytes.maketrans(b"0+" + _ODD, b"1-" + b"x" * len(_ODD))
_QUOTED_NUMBERS = re.compile(rb'(?i)" *(?:[-+.\d][-+.,\de]*|true|false|\[[^"]*\]) *"')


class Dialect(NamedTuple):
    sep: str
    title_lines: int
    header: bool
    numeric: list[bool]  # whether each column holds numbers or lists of them


def quoted_cell(separators: str, runs: bool = False) -> re.Pattern[bytes]:
    """A pattern for a cell in quotes. A quote that opens a cell and is never closed is no match.

    The group `doubled` is the text if its quotes are doubled, and `escaped` if they follow
    backslashes, as in R. With neither, the quotes close on their line before the cell ends, as in
    `"Go," she said`. With `runs`, the group `run` takes at once any number of cells that would mean
    the same without quotes, and the text between them.
    """
    sep = re.escape(separators)
    opening = rf'"(?:(?<![^{sep}\r\n]")|(?<=[{sep}] "))'
    closing = rf'"(?= *(?:[{sep}\r\n]|\Z))'
    doubled, escaped = r'(?P<doubled>(?:[^"]++|"")*+)', r'(?P<escaped>(?:[^"\\]++|\\.)*+)'
    plain = rf'[^"{sep}\r\n]++{closing}'
    run = rf'(?P<run>{plain}(?:[^"]*+{opening}{plain})*+)|' if runs else ""
    cell = rf'{opening}(?:{run}{doubled}{closing}|{escaped}{closing}|(?:[^"\r\n]++|"")*+")'
    return re.compile(cell.encode())


def unpadded(data: bytes) -> bytes:
    """The text without the separators with which a spreadsheet fills up the lines of a title."""
    # Lines that have one cell, the first of them in words, above a line that has several.
    start = rb'(?![-+.\d]*[,;\t]|[-+.\d]+e|"?\[)(?=.*([,;\t])\1\r?\n)'
    title = re.match(start + rb'(?:(?:"[^"\n]*"|(?!\1).)*+\1*\r?\n)++(?=.*\1(?!\1)\S)', data)
    return re.sub(rb"[,;\t]+(?=\r?\n)", b"", title[0]) + data[title.end() :] if title else data


def squeezed(line: bytes) -> bytes:
    """A line of aligned columns, with one space between them and none at its ends."""
    return b" ".join(filter(None, line.split(b" ")))


def sniff(data: bytes, separators: list[str], decimal: str, path: Path) -> Dialect:
    """The dialect that gives columns, from the earliest line, with the most numbers.

    The empty string among the `separators` stands for any of comma, semicolon, tab and bar. A
    table of one column gets the last of them.
    """
    duckdb, found = library("duckdb", path), [Dialect(",", 0, True, [False])]
    samples = [(sep, _sample(data, sep, decimal)) for sep in separators]
    samples[:0] = [(sep, [squeezed(s) for s in own]) for sep, own in samples if sep == " "]
    with duckdb.connect(config=_OFFLINE) as database, tempfile.TemporaryDirectory() as folder:
        # A ragged line hides the columns from the sniffer, and then the first two lines decide.
        for n_lines in (_SAMPLE_RECORDS, 2):
            for sep, lines in samples:
                size = (file := Path(folder, "sample")).write_bytes(b"\n".join(lines[:n_lines]))
                values: dict[str, Any] = {"file": str(file), "size": size + 2**10}
                values |= {"sep": sep} if sep else {}
                with contextlib.suppress(duckdb.InvalidInputException):
                    query = _SNIFF.format(", delim = $sep" if sep else "")
                    found.append(Dialect(*database.execute(query, values).fetchone()))
            if len((best := max(found, key=_merit)).numeric) > 1:
                return best
    return best._replace(sep=separators[-1], title_lines=0)


def _merit(dialect: Dialect) -> tuple[bool, int, int, bool]:
    # Spaces also stand between words and after commas, so they need numbers and lose a tie.
    spaces, numbers = dialect.sep == " ", sum(dialect.numeric)
    columns = len(dialect.numeric) > 1 and (numbers > 0 or not spaces)
    return columns, -dialect.title_lines, numbers, not spaces


def _sample(data: bytes, sep: str, decimal: str) -> list[bytes]:
    """The first records, with a 1 or an x in place of each list, quoted cell and comment."""
    quoted = quoted_cell(sep or ",;\t|")
    records = (m[0] for m in re.finditer(rb'(?:%b|[^"\r\n]++|")++' % quoted.pattern, data))
    lines = []
    for line in itertools.islice(
        (r for r in records if r.strip(BLANK + sep.encode())), _SAMPLE_RECORDS
    ):
        line = quoted.sub(lambda m: b"1" if _QUOTED_NUMBERS.fullmatch(m[0]) else b"x", line)
        line = _LIST.sub(b"1", line if sep == decimal else line.replace(decimal.encode(), b"."))
        lines.append(line.translate(_PLAIN))
    # numpy.savetxt writes its header and its footer as comments.
    text = re.sub(rb"\A(?:# .*\n)+(?!#)", lambda m: b"x\n" * m[0].count(b"\n"), b"\n".join(lines))
    text = re.sub(rb"(?:\n#.*)+\Z", b"", text)
    return (text if sep == " " else text.replace(b" ", b"")).splitlines()
