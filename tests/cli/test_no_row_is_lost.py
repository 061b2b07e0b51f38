"""Each record of a text table gives one row, or its line is named in a warning or an error."""

import csv
import re
import warnings

import numpy as np
import pytest

from ctrlfast._cli import _build_parser, inputs

pd, pl, *_ = map(pytest.importorskip, ["pandas", "polars", "pyarrow", "duckdb"])

TEXTS = [
    *["plain", "two words", "a, b", "a;b|c", "tab\there", "it's", "'tis", "# hash", "é ÿ 語"],
    *['"open', 'closed"', 'a 12" disc', '"both"', '"Go," she said', '"', "back\\", '\\"'],
    *["['tall', 'old']", "[1, 2", "3]", "1,5", "007", "NA", "=1+1", " padded ", ""],
]
LONG_TEXTS = ["two\nlines", "cr\r\nlf", "gap\n\nbetween", 'a "b"\n"c", d', "x\n1,2,3;4\t5"]


def by_pandas(path, table, sep, header, rng):
    quoting = rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_NONNUMERIC, csv.QUOTE_ALL])
    pd.DataFrame(table).to_csv(path, sep=sep, header=header, index=False, quoting=int(quoting))


def by_polars(path, table, sep, header, rng):
    ending = str(rng.choice(["\n", "\r\n"]))
    pl.DataFrame(table).write_csv(
        path, separator=sep, include_header=header, line_terminator=ending
    )


def by_csv(path, table, sep, header, rng):
    with open(path, "w", encoding="utf-8", newline="") as file:
        rows = [list(table)] * header + list(zip(*table.values(), strict=True))
        csv.writer(file, delimiter=sep).writerows(rows)


def by_numpy(path, table, sep, header, rng):
    """With no quoting at all, so a quote in a cell is a stray one."""
    cells = np.array(list(table.values()), object).T
    np.savetxt(path, cells, "%s", sep, header=sep.join(table) * header, encoding="utf-8")


def read(*words):
    """The data, or None if it is refused, and the warnings and the error as one text."""
    args = _build_parser().parse_args(["cluster", *map(str, words), "-o", "out.csv"])
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            data, error = inputs.read(args, "none"), ""
        except ValueError as refusal:
            data, error = None, str(refusal)
    return data, "\n".join([*(str(warning.message) for warning in caught), error])


def random_table(write, path, rng):
    n, d = rng.choice([3, 12, 70]), rng.choice([1, 2, 6])
    X = rng.normal(size=(n, d)).round(5)
    sep, header = str(rng.choice(list(",;\t| "))), bool(rng.integers(4))
    pool = [t for t in TEXTS if t and sep not in t] if write is by_numpy else TEXTS + LONG_TEXTS
    awkward = rng.random(n) < rng.choice([0.05, 0.5])
    notes = [str(rng.choice(pool)) if odd else f"note{i}" for i, odd in enumerate(awkward)]
    columns = [(f"x{j}", X[:, j].tolist()) for j in range(d)]
    if write is not by_numpy and rng.random() < 0.25:
        columns = [("e", [str(row) for row in (X if rng.integers(2) else X.tolist())])]
    columns.insert(at := int(rng.integers(len(columns) + 1)), ("note", notes))
    write(path, dict(columns), sep, header, rng)
    return X, notes, ["--keep", "note" if header and rng.integers(2) else at], header


@pytest.mark.parametrize("seed", range(15))
@pytest.mark.parametrize("write", [by_pandas, by_polars, by_csv, by_numpy])
def test_random_tables(write, seed, tmp_path):
    rng = np.random.default_rng([seed, *write.__name__.encode()])
    path = tmp_path / f"d.{rng.choice(['csv', 'tsv', 'txt'])}"
    X, notes, options, header = random_table(write, path, rng)
    # An empty first cell above a row of numbers is also how pandas writes a header.
    options += ["--no-header"] * (ambiguous := not header and notes[0] == "")
    data, said = read(path, *options)
    whole = data is not None and np.array_equal(data.X, X)
    if write is by_numpy and any(note.startswith('"') for note in notes):
        assert whole or re.search(r"lines? \d+.*--no-quotes", said), said
        data, said = read(path, *options, "--no-quotes")
    assert data is not None, said
    np.testing.assert_array_equal(data.X, X)
    assert list(data.kept.values()) == [notes]
    assert header or ambiguous or "--no-header" in said


@pytest.mark.parametrize("row", [0, 40, 49])
@pytest.mark.parametrize(("write", "width"), [(by_pandas, 3), (by_polars, 1), (by_csv, 1)])
def test_an_empty_record_is_named(write, width, row, tmp_path):
    values = [None if i == row else i / 7 for i in range(50)]
    table = {f"x{j}": values for j in range(width)}
    write(tmp_path / "d.csv", table, ",", True, np.random.default_rng(row))
    assert re.search(rf"line {row + 2}\b", read(tmp_path / "d.csv")[1])


@pytest.mark.parametrize("sep", "; ")
@pytest.mark.parametrize("row", [0, 20, 49])
@pytest.mark.parametrize("cells", [["1.5", "2.5"], ["1.5", "NA", "2.5"], ["1.5"] * 4])
def test_a_faulty_record_is_named_by_its_line(sep, row, cells, tmp_path):
    lines = [sep.join(cells if i == row else [f"{i}.5", "0.25", "-1.0"]) for i in range(50)]
    (tmp_path / "d.csv").write_text("\n".join([sep.join("abc"), "", *lines]))
    data, said = read(tmp_path / "d.csv")
    assert data is None
    assert re.search(rf"line {row + 3}\b", said), said


@pytest.mark.parametrize(
    "first", ["s0,1.5,2.5,a", ",1.5,2.5,a", "s0,NA,2.5,a", "s0,0,1,a", "s0,1.5,a", "1.5"]
)
def test_a_first_line_of_numbers_is_never_dropped_in_silence(first, tmp_path):
    rest = [f"s{i},{i % 3},{i % 5},b" for i in range(1, 40)]
    (tmp_path / "d.csv").write_text("\n".join([first, *rest]))
    assert "line 1 of" in read(tmp_path / "d.csv", "--drop", 0, "--drop", -1)[1]


@pytest.mark.parametrize("at", [0, 2])
@pytest.mark.parametrize("rows", [(0, 3), (5, 45), (40, 45)])
def test_stray_quotes_that_pair_up_are_named(at, rows, tmp_path):
    table = [["a", "b"], *([f"{i}.5", "0.5"] for i in range(50))]
    for i, cells in enumerate(table):
        cells.insert(at, {rows[0] + 1: '"open', rows[1] + 1: '12"'}.get(i, "note"))
    (tmp_path / "d.tsv").write_text("\n".join(map("\t".join, table)))
    assert f"line {rows[0] + 2} of" in read(tmp_path / "d.tsv", "--drop", "note")[1]
    assert len(read(tmp_path / "d.tsv", "--drop", "note", "--no-quotes")[0].X) == 50
