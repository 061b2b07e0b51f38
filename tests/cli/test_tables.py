"""CSV, TSV and Parquet, as people and programs save them."""

import csv
import gzip
import re
import shlex
from argparse import Namespace
from pathlib import Path

import numpy as np
import pytest
from command_line import NAMES, X, assert_the_clean_model, refusal, y

import ctrlfast as cf
from ctrlfast._cli.formats import parquet
from ctrlfast._data.stored import StoredRows

pd, pa, pq, _ = map(pytest.importorskip, ["pandas", "pyarrow", "pyarrow.parquet", "duckdb"])

FEATURES = pd.DataFrame(X).add_prefix("x")
FRAME = FEATURES.assign(kind=NAMES)
CLEAN = FRAME.to_csv(index=False)
HEADER, *LINES = CLEAN.splitlines(keepends=True)
BODY = "".join(LINES)


def write(name, contents):
    Path(name).write_bytes(contents.encode() if isinstance(contents, str) else contents)


def as_csv(frame=FRAME, **options):
    return frame.to_csv(**{"index": False, **options})


def with_cell(value, column="x3"):
    frame = FRAME.astype(object)
    frame.loc[4, column] = value
    return as_csv(frame)


def as_r(sep):
    """As write.table does it: no name above the row names, and a backslash before a quote."""
    frame = FRAME.assign(note=['a "b", c', ""] * 20).rename(index="car {}".format)
    options = {"quoting": csv.QUOTE_NONNUMERIC, "doublequote": False, "escapechar": "\\"}
    return frame.to_csv(sep=sep, index_label=False, **options)


SAVED = {
    "clean": ("d.csv", CLEAN, ""),
    "semicolons": ("d.csv", as_csv(sep=";"), ""),
    "tabs": ("d.tsv", as_csv(sep="\t"), ""),
    "blanks between": ("d.txt", as_csv(sep=" "), ""),
    "byte-order mark": ("D.CSV", "\ufeff" + as_csv(lineterminator="\r\n"), ""),
    "blank rows": ("d.csv", f"\n{HEADER}\n\n{BODY}\n", ""),
    "index": ("d.csv", as_csv(index=True), ""),
    "index read back": ("d.csv", as_csv(FRAME.reset_index(names="Unnamed: 0"), index=True), ""),
    "quotes": ("d.csv", as_csv(sep=";", quoting=csv.QUOTE_ALL), ""),
    "padding": ("d.csv", CLEAN.replace(",", " , "), ""),
    "last separator": ("d.csv", CLEAN.replace("\n", ",\n"), ""),
    "two forms of an accent": ("d.csv", CLEAN.replace("é", "e\u0301", 1), ""),
    "gzip": ("d.csv.gz", gzip.compress(CLEAN.encode()), ""),
    "decimal commas": ("d.csv", as_csv(sep=";", decimal=","), "--decimal ,"),
    "quoted decimal commas": ("d.csv", as_csv(decimal=","), "--decimal ,"),
    "title": ("d.csv", f"Measurements\n\n{CLEAN}", "--skip-rows 2"),
    "cp1252": ("d.csv", CLEAN.encode("cp1252"), "--encoding cp1252"),
    "utf-16": ("d.txt", as_csv(sep="\t").encode("utf-16"), "--encoding utf-16"),
    "marked utf-16": ("d.txt", as_csv(sep="\t").encode("utf-16"), ""),
    "UCI": ("d.data", CLEAN, ""),
    "Parquet by its first bytes": ("d.parquet.gzip", FRAME.to_parquet(compression="gzip"), ""),
    "other separator": ("d.csv", as_csv(sep=":"), "--sep :"),
    "long text": ("d.csv", as_csv(FRAME.assign(n=["word " * 500_000] + [""] * 39)), "--drop n"),
    "lists of tags": ("d.tsv", as_csv(FRAME.assign(n="['a', 'b']"), sep="\t"), "--drop n"),
    "ids with commas": ("d.tsv", as_csv(FRAME.assign(n=",1" * 30), sep="\t"), "--drop n"),
    "a stray quote": ("d.csv", as_csv(FRAME.assign(n="Q")).replace("Q", '"a', 1), "--drop n"),
    "bad unused bytes": (
        "d.csv",
        as_csv(FRAME.assign(n="Q")).encode().replace(b"Q", b"\xff"),
        "--drop n",
    ),
    "R": ("d.txt", as_r(" "), "--drop note"),
    "R with tabs": ("d.tsv", as_r("\t"), "--drop note"),
    "aligned": ("d.dat", FRAME.to_string(float_format=str), ""),
    "savetxt": ("d.txt", "# " + as_csv(sep=" "), ""),
    "savetxt with commas": ("d.csv", f"# {CLEAN}", ""),
    "a pattern for a name": ("[d]*';--.csv", CLEAN, ""),
    "notes": ("d.csv", as_csv(FRAME.assign(n1="a\nb", n2=1, id=2)), "--drop n* --drop -1"),
}


@pytest.mark.parametrize("case", SAVED)
def test_a_table_as_people_save_it_gives_the_clean_model(run, case):
    name, contents, options = SAVED[case]
    write(name, contents)
    assert run(f"fit {shlex.quote(name)} --label kind {options} -d 8 -o m.ctrl").err == ""
    assert_the_clean_model("m.ctrl", NAMES)
    assert cf.load("m.ctrl").feature_names_in_.tolist() == list(FEATURES)


@pytest.mark.parametrize(
    ("cells", "labels"),
    [
        (["NA", "None"], ["NA", "None"]),
        (["1.0", "2"], [1, 2]),
        (["007", "7"], ["007", "7"]),
        ([str(2**60), str(2**60 + 1)], [2**60, 2**60 + 1]),
        (["a, b", 'the "c"'], ["a, b", 'the "c"']),
        (["2024-01-02", "true"], ["2024-01-02", "true"]),
    ],
)
def test_labels_keep_their_spelling(run, cells, labels):
    write("d.csv", as_csv(FEATURES.assign(kind=np.array(cells)[y])))
    assert run("fit d.csv --label kind -d 8 -o m.ctrl").err == ""
    assert_the_clean_model("m.ctrl", np.array(labels)[y])


@pytest.mark.parametrize(
    ("contents", "warning"),
    [
        (f"Measurements\n\n{CLEAN}", "line 1 of d.csv is a title"),
        (f"Run 3, lab B\nMonday\n{as_csv(sep=';')}", "--skip-rows 2"),
        (f"{HEADER}{',' * 16}\n{BODY},,,\n", "lines 2, 43 of d.csv holds no values"),
        (f"Measurements{',' * 16}\n{',' * 16}\n{CLEAN}", "line 1 of d.csv is a title"),
        (f'"Run 3, lab B"{"," * 16}\r\n2024{"," * 16}\r\n{CLEAN}', "--skip-rows 2"),
        (f"Run 3, lab B{';' * 16}\n{as_csv(sep=';')}", "line 1 of d.csv is a title"),
        (f"{CLEAN}# the end\n", "line 42 of d.csv is a comment"),
    ],
    ids=range(7),
)
def test_lines_that_give_no_row_are_named(run, contents, warning):
    write("d.csv", contents)
    assert warning in run("fit d.csv --label kind -d 8 -o m.ctrl").err
    assert_the_clean_model("m.ctrl", NAMES)


WORDS = ["the", ",", '"', "#", "1990", "a\xa0b", '"', "|", *(f"w{i}" for i in range(32))]
VECTORS = "".join(f"{w} {' '.join(map(str, row))} \n" for w, row in zip(WORDS, X, strict=True))


def keyed_vectors(sep):
    return "".join(f"w{i}{sep}{' '.join(map(str, row))}\n" for i, row in enumerate(X))


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("d.vec", lambda name: write(name, f"40 16\n{VECTORS}")),
        ("glove.txt", lambda name: write(name, VECTORS.replace(" \n", "\n"))),
        ("d.txt", lambda name: write(name, keyed_vectors("\t"))),
        ("d.csv", lambda name: write(name, keyed_vectors(","))),
        ("d.txt", lambda name: np.savetxt(name, X, header="a " * 14 + "b\nrows: 40\ncolumns: 16")),
        ("d.txt", lambda name: np.savetxt(name, X, "%25.16e", "")),
        ("d.txt", lambda name: np.savetxt(name, X, "%25.16e\t", "")),
        ("d.csv", lambda name: np.savetxt(name, X, header="on\nmany words " * 9, footer="end")),
    ],
    ids=["word2vec", "GloVe", "tab", "comma", "Octave", "MATLAB", "MATLAB with tabs", "savetxt"],
)
def test_matrices_and_word_vectors(run, name, save):
    save(name)
    warned = run(f"fit {name} y.npy -d 8 -o m.ctrl").err
    assert ("--no-header" in warned) != name.endswith(".vec")
    assert_the_clean_model("m.ctrl", y)


def test_word_vectors_keep_their_words(run):
    write("d.vec", f"40 16\n{VECTORS}")
    run("cluster d.vec --keep 0 -k 2 -o c.parquet")
    assert pd.read_parquet("c.parquet").iloc[:, 0].tolist() == WORDS
    write("d.vec", f"50 16\n{VECTORS}")
    assert "line 1 of d.vec" in run("fit d.vec y.npy -o m.ctrl").err
    write("d.txt", "40 16\n" + FEATURES.to_csv(sep=" ", header=False))
    assert "of 16 features" in run("fit d.txt y.npy -o m.ctrl").out
    write("d.txt", as_csv(FEATURES.mask(X[4, 0] == X), sep=" ", header=False, na_rep="NA"))
    assert "('NA') in sample 5" in refusal(run, "fit d.txt y.npy -o m.ctrl")


def test_na_among_numbers_is_a_class_with_a_warning(run):
    write("d.csv", as_csv(FEATURES.assign(kind=np.array(["1", "NA"])[y])))
    assert "NA among numbers" in run("fit d.csv --label kind -o m.ctrl").err
    assert cf.load("m.ctrl").classes_.tolist() == ["1", "NA"]


def test_a_likely_misspelling_is_pointed_out(run):
    write("d.csv", with_cell("Cat", "kind"))
    assert "both 'cat' and 'Cat'" in run("fit d.csv --label kind -o m.ctrl").err


def test_a_column_that_counts_the_rows_is_pointed_out(run):
    write("d.csv", as_csv(FRAME.assign(Id=range(1, 41))))
    assert "--drop Id" in run("fit d.csv --label kind -o m.ctrl").err


@pytest.mark.parametrize(
    ("line", "options", "row"),
    [
        ("00{}.5,+01.5", "", [0.5, 1.5]),
        ("{}.5,1.5,", "--drop -1", [0.5, 1.5]),
        ("{}.5,1.5,,", "", [0.5, 1.5]),
        ("# 7\t{}.5\t1.5", "--drop 0", [0.5, 1.5]),
        ("{},5", "--decimal ,", [0.5]),
    ],
)
def test_lines_that_could_mislead_the_sniffer(run, line, options, row):
    write("d.txt", "\n".join([line.format(0)] * 3 + [line.format(4)]))
    assert "to 4 rows" in run(f"fit d.txt {options} -m PCAGame -d 1 -o m.ctrl").out
    assert cf.load("m.ctrl").mean_.tolist() == [row[0] + 1, *row[1:]]


def test_a_word_in_a_dropped_column_makes_no_header(run):
    write("d.csv", as_csv(FEATURES.assign(note=["first"] + [""] * 39), header=False))
    assert "taken as a sample" in run("fit d.csv y.npy --drop -1 -d 8 -o m.ctrl").err
    assert_the_clean_model("m.ctrl", y)


def test_a_first_row_of_numbers(run):
    write("d.csv", as_csv(header=False))
    assert "--no-header" in run("fit d.csv --label -1 -d 8 -o m.ctrl").err
    assert_the_clean_model("m.ctrl", NAMES)
    wavelengths = FEATURES.set_axis(range(400, 416), axis=1)
    for frame, arguments in [
        (pd.DataFrame(X), "y.npy"),
        (wavelengths, "y.npy --header"),
        (wavelengths.assign(kind=y), "--label kind"),
        (FEATURES.T, "y.npy --transpose"),
    ]:
        write("d.csv", as_csv(frame))
        assert run(f"fit d.csv {arguments} -d 8 -o m.ctrl").err == ""
        assert_the_clean_model("m.ctrl", y)


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (as_csv(sep=";", decimal=","), "--decimal ,"),
        (as_csv(decimal=","), "--decimal ,"),
        (f"Day,Monday{',' * 15}\n{CLEAN}", "--skip-rows"),
        (f"{'Run 3, lab B, ' * 15}\n{CLEAN}", "--skip-rows"),
        (as_csv(sep=":"), "--sep"),
        (as_csv(FRAME.assign(who="Ann")), "--drop who"),
        (as_csv(FRAME.assign(day="2024-01-02")), "--drop day"),
        (with_cell(None), "'x3' has a missing or infinite value in sample 5"),
        (with_cell("NA"), "'x3' has a missing value ('NA') in sample 5"),
        (with_cell("1,234.5"), "no thousands separator"),
        (with_cell(np.inf), "infinite value in sample 5"),
        (with_cell(None, "kind"), "missing label in sample 5 (line 6)"),
        (with_cell(" ", "kind"), "missing label in sample 5"),
        (HEADER + BODY.replace("\n", ",\n"), "line 2 has 18 cells"),
        (CLEAN + CLEAN, "second header"),
        (CLEAN + "1,2,3\n", "line 42 has 3 cells"),
        (CLEAN.replace("x1,", "x0,"), "several columns are named 'x0'"),
        (CLEAN.replace("x1,", ","), "column 1 has values and no name"),
        (CLEAN.replace("kind", "class"), "--label kind names no column. It has x0"),
        (CLEAN.encode("cp1252"), "--encoding cp1252"),
        (CLEAN.encode("utf-16-le"), "--encoding utf-16"),
        (HEADER, "no rows below"),
        ("", "no rows"),
    ],
    ids=lambda value: value if 0 < len(value) < 60 else "",
)
def test_an_ambiguous_or_faulty_table_is_refused_with_the_cause(run, contents, message):
    write("d.csv", contents)
    assert message in refusal(run, "fit d.csv --label kind -o m.ctrl")


@pytest.mark.parametrize(
    ("name", "contents", "labels"),
    [
        ("y.txt", "\ufeff" + "\r\n".join(NAMES) + "\r\n\r\n", NAMES),
        ("y.txt", "".join(f"{label:.18e}\n" for label in y), y),
        ("y.txt", " ".join(map(str, y)), y),
        ("y.txt", "\n".join(["kind", *NAMES]), NAMES),
        ("y.csv", "\n".join(NAMES), NAMES),
        ("y.csv", ",".join(NAMES), NAMES),
        ("y.csv", pd.Series(y).to_csv(), y),
        ("y.csv", pd.Series(y).to_csv(index=False), y),
        ("y.csv:kind", CLEAN, NAMES),
    ],
    ids=range(9),
)
def test_labels_in_a_text_file(run, name, contents, labels):
    write(name.split(":")[0], contents)
    run(f"fit X.npy {name} -d 8 -o m.ctrl")
    assert_the_clean_model("m.ctrl", labels)


def test_one_label_too_many_is_not_taken_for_a_header(run):
    write("y.txt", "\n".join(map(str, [0, *y])))
    assert "40 samples, and y.txt has 41" in refusal(run, "fit X.npy y.txt -o m.ctrl")


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_a_model_finds_its_columns_by_name(run, suffix):
    write("d.csv", CLEAN)
    run("fit d.csv --label kind -o m.ctrl")
    save = getattr(pd.DataFrame, f"to_{suffix}")
    save(FRAME.iloc[:, ::-1].assign(id=7), f"e.{suffix}")
    assert run(f"transform m.ctrl e.{suffix} --predict -o y.npy").err == ""
    assert np.load("y.npy").tolist() == NAMES.tolist()
    save(FRAME.drop(columns="x5"), f"e.{suffix}")
    assert "fitted on: x5" in refusal(run, f"transform m.ctrl e.{suffix} -o Z.npy")


@pytest.mark.parametrize("suffix", ["csv", "tsv", "parquet"])
def test_a_model_finds_its_vectors_by_name(run, suffix):
    def save(name, **columns):
        frame = pd.DataFrame(columns)
        if suffix == "parquet":
            return frame.to_parquet(f"{name}.parquet")
        return frame.to_csv(f"{name}.{suffix}", sep="\t" if suffix == "tsv" else ",")

    title, body = X[:, :8].tolist(), X[:, 8:].tolist()
    save("d", id=range(40), title=title, body=body, kind=NAMES)
    assert "--drop id" in run(f"fit d.{suffix} --label kind -o m.ctrl").err
    assert run(f"fit d.{suffix} --label kind --drop id -d 8 -o m.ctrl").err == ""
    assert_the_clean_model("m.ctrl", NAMES)
    save("e", body=body, note=NAMES, title=title)
    run(f"transform m.ctrl e.{suffix} --predict -o y.npy")
    assert np.load("y.npy").tolist() == NAMES.tolist()
    frame = pd.DataFrame({"body": body, "title": title})
    assert cf.load("m.ctrl").predict(frame).tolist() == NAMES.tolist()
    save("e", title=X[:, :7].tolist(), body=X[:, 7:].tolist())
    assert "differ in length" in refusal(run, f"transform m.ctrl e.{suffix} -o Z.npy")
    save("e", title=title, other=body)
    assert "fitted on: body" in refusal(run, f"transform m.ctrl e.{suffix} -o Z.npy")


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_kept_columns_join_results_to_their_rows(run, suffix):
    ids, notes = [f"{i:03}" for i in range(40)], ['=cmd("a")', "two\r\nlines, é"] * 20
    frame = FEATURES.assign(id=ids, note=pd.Categorical(notes), cluster=NAMES)
    getattr(frame, f"to_{suffix}")(f"d.{suffix}", index=False)
    keep = "--keep id --keep note --keep cluster"
    assert "of 16 features" in run(f"cluster d.{suffix} {keep} -k 2 --save m -o c.parquet").out
    found = pd.read_parquet("c.parquet")
    assert list(found) == ["id", "note", "input_cluster", "cluster"]
    assert (found["id"].tolist(), found["note"].tolist()) == (ids, notes)
    run(f"transform m d.{suffix} --keep note --keep x0 --score -o s.csv")
    found = pd.read_csv("s.csv")
    assert found["note"][:2].tolist() == [f"'{notes[0]}", notes[1]]
    assert found["x0"].tolist() == pytest.approx(X[:, 0])
    assert ".csv, .tsv, .parquet" in refusal(run, f"cluster d.{suffix} {keep} -o c.npy")


@pytest.mark.parametrize(
    ("classes", "cells"),
    [
        (["1", "2.50"], ["1", "2.50"]),
        (["1", "2"], [1.0, 2.0]),
        ([1, 2], ["1", "2"]),
        ([False, True], [False, True]),
        (["e\u0301", "=a"], ["é", "=a"]),
    ],
)
@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_evaluate_reads_labels_as_the_model_has_them(run, no_matplotlib, suffix, classes, cells):
    cf.save(cf.CTRLMSP(8).fit(X, np.array(classes)[y]), "m.ctrl")
    getattr(FEATURES.assign(kind=np.array(cells)[y]), f"to_{suffix}")(f"d.{suffix}")
    printed = run(f"evaluate m.ctrl d.{suffix} --label kind")
    assert re.search(r"accuracy +\| 1 ", printed.out)
    assert "classes" not in printed.err


def test_evaluate_refuses_text_for_classes_that_are_numbers(run):
    run("fit X.npy y.npy -o m.ctrl")
    write("y.txt", "\n".join([*map(str, y[1:]), "unknown"]))
    assert "such as 'unknown'" in refusal(run, "evaluate m.ctrl X.npy y.txt")


def test_a_formula_stays_text_in_a_spreadsheet(run):
    labels = np.array(["=1+1", "'@x"])[y]
    FEATURES.rename(columns={"x0": "+x"}).assign(kind=labels).to_parquet("d.parquet")
    run("fit d.parquet --label kind -d 8 -o m.ctrl")
    run("transform m.ctrl d.parquet --predict -o y.csv")
    assert set(pd.read_csv("y.csv")["label"]) == {"'=1+1", "''@x"}
    run("fit X.npy y.csv -d 8 -o again.ctrl")
    assert_the_clean_model("again.ctrl", labels)
    run("transform m.ctrl d.parquet -o Z.csv")
    run("transform m.ctrl Z.csv --inverse -o X.csv")
    assert Path("X.csv").read_text().startswith('"\'+x","x1"')
    run("transform m.ctrl X.csv --predict -o y.parquet")
    assert pd.read_parquet("y.parquet")["label"].tolist() == labels.tolist()


def write_parts():
    Path("d.parquet").mkdir()
    Path("d.parquet/_SUCCESS").touch()
    for part in range(20):
        FRAME[2 * part : 2 * part + 2].to_parquet(f"d.parquet/part.{part}.parquet")


TENSORS = pa.FixedShapeTensorArray.from_numpy_ndarray(X.reshape(40, 4, 4))
PARQUET = {
    "plain": lambda: FRAME.to_parquet("d.parquet", row_group_size=7),
    "index": lambda: FRAME.set_axis(pd.Index(np.arange(40) ** 2, name="id")).to_parquet(
        "d.parquet"
    ),
    "nullable": lambda: FRAME.convert_dtypes().astype({"kind": "category"}).to_parquet("d.parquet"),
    "lists": lambda: pq.write_table(pa.table({"v": X.tolist(), "kind": NAMES}), "d.parquet"),
    "tensors": lambda: pq.write_table(pa.table({"v": TENSORS, "kind": NAMES}), "d.parquet"),
    "parts": write_parts,
}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("case", PARQUET)
def test_parquet_gives_the_clean_model(run, case, stream, request):
    if stream:
        request.getfixturevalue("streaming")
    PARQUET[case]()
    assert run("fit d.parquet --label kind -d 8 -o m.ctrl").err == ""
    assert_the_clean_model("m.ctrl", NAMES)
    run("transform m.ctrl d.parquet --drop kind --predict -o y.npy")
    assert np.load("y.npy").tolist() == NAMES.tolist()


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({"v": [1.0, None], "kind": [0, 1]}, "'v' has a missing or infinite value in sample 2"),
        ({"v": [1.0, 2.0], "kind": [0, None]}, "missing label in sample 2"),
        ({"v": [1.0, 2.0], "kind": ["a", None]}, "missing label in sample 2"),
        ({"v": [[1.0], [1.0, 2.0]], "kind": [0, 1]}, "another length"),
        ({"v": ["a", "b"], "kind": [0, 1]}, "--drop v"),
        ({"v": [{"a": 1}, {"a": 2}], "kind": [0, 1]}, "--drop v"),
        ({"v": pa.array([{"a": 2}] * 2, pa.map_("str", "int8")), "kind": [0, 1]}, "--drop v"),
        ({"v": [[1.0, 2.0], [1.0, None]], "kind": [0, 1]}, "in sample 2"),
        ({"v": [1.0, 2.0], "kind": [0.5, 1]}, "label 0.5"),
        ({"v": [], "kind": []}, "no rows"),
    ],
)
def test_a_faulty_parquet_column_is_named(run, table, message):
    pq.write_table(pa.table(table), "d.parquet")
    assert message in refusal(run, "fit d.parquet --label kind -o m.ctrl")


def test_a_folder_of_parts_has_any_name_and_other_files(run):
    write_parts()
    folder = Path("d.parquet").rename("train.csv")
    (folder / "part.3.parquet").rename(folder / "part.3")
    (folder / "README.md").write_text("About")
    (folder / "images").mkdir()
    assert run("fit train.csv train.csv:kind --drop kind -d 8 -o m.ctrl").err == ""
    assert_the_clean_model("m.ctrl", NAMES)
    (folder / "part.4.parquet").write_text("")
    assert "part.4.parquet: it is damaged" in refusal(run, "fit train.csv y.npy -o m.ctrl")
    (folder / "part.5.parquet").rename(folder / "images/part.parquet")
    assert "the folder images" in refusal(run, "fit train.csv y.npy -o m.ctrl")


def test_parts_of_different_types_are_refused(run):
    write_parts()
    FRAME.astype({"x0": int})[:2].to_parquet("d.parquet/part.0.parquet")
    assert "differs from part.0" in refusal(run, "fit d.parquet --label kind -o m.ctrl")


def test_streamed_parquet_rows_come_in_any_order(tmp_path, streaming):
    FEATURES.to_parquet(tmp_path / "d.parquet", row_group_size=11)
    rows = parquet.read_table(tmp_path / "d.parquet", Namespace(label=None, drop=[], keep=[]), []).X
    assert isinstance(rows, StoredRows)
    for index in (slice(30, 40), slice(0, 1), np.array([39, 2, 11, 10]), slice(9, 35)):
        assert np.array_equal(rows[index], X[index])
