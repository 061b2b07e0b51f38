"""A column of vectors gives several features, and a model finds it by name."""

import io

import numpy as np
import pytest

import ctrlfast as cf
from ctrlfast._data.validation import check_matrix

pd, pl, pa, dd = map(pytest.importorskip, ["pandas", "polars", "pyarrow", "dask.dataframe"])

X, Y = cf.datasets.make_subspaces(20, 12, [2, 2, 2], alpha=1, random_state=0)
X = X.round(6)
NAMES = [f"{name}[{j}]" for name in ("title", "body") for j in range(6)]


def through_csv(cells):
    return pd.read_csv(io.StringIO(pd.DataFrame({"e": cells}).to_csv()))["e"]


def as_tensor(row):
    return f"tensor({row.tolist()},\n       device='cuda:0', dtype=torch.float64)"


COLUMNS = {
    "pandas-arrays": (pd.DataFrame, lambda rows: pd.Series(list(rows))),
    "pandas-lists": (pd.DataFrame, lambda rows: pd.Series(rows.tolist())),
    "pandas-arrow": (
        pd.DataFrame,
        lambda rows: pd.Series(list(rows), dtype=pd.ArrowDtype(pa.list_(pa.float64()))),
    ),
    "printed-lists": (pd.DataFrame, lambda rows: through_csv(rows.tolist())),
    "printed-arrays": (pd.DataFrame, lambda rows: through_csv(list(rows))),
    "printed-scalars": (pd.DataFrame, lambda rows: through_csv(list(map(list, rows)))),
    "printed-tuples": (pd.DataFrame, lambda rows: through_csv(list(map(tuple, rows.tolist())))),
    "printed-tensors": (pd.DataFrame, lambda rows: through_csv(list(map(as_tensor, rows)))),
    "polars-lists": (pl.DataFrame, lambda rows: pl.Series(rows.tolist())),
    "polars-arrays": (pl.LazyFrame, pl.Series),
    "arrow-lists": (pa.table, lambda rows: pa.array(rows.tolist())),
    "arrow-nested": (pa.table, lambda rows: pa.array(rows.reshape(60, 2, -1).tolist())),
    "arrow-tensors": (
        pa.record_batch,
        lambda rows: pa.FixedShapeTensorArray.from_numpy_ndarray(rows.reshape(60, 2, -1).copy()),
    ),
}


@pytest.mark.parametrize("kind", COLUMNS)
def test_a_model_finds_its_vectors_among_other_columns(kind, tmp_path):
    frame, column = COLUMNS[kind]
    np.testing.assert_array_equal(check_matrix(column(X)), X)
    title, body = column(X[:, :6]), column(X[:, 6:])
    cf.save(cf.CTRLMSP(6).fit(frame({"title": title, "body": body}), Y), tmp_path / "m")
    model = cf.load(tmp_path / "m")
    assert model.feature_names_in_.tolist() == NAMES
    later = frame({"body": body, "note": ["text"] * 60, "title": title})
    np.testing.assert_allclose(model.transform(later), X @ model.encoder_.T, atol=1e-12)
    assert cf.metrics.evaluate(model, later, Y).accuracy == 1
    assert cf.compression.reconstruction_loss(model, later) < 1e-6
    with pytest.raises(ValueError, match=r"missing:\n- body\[0\]"):
        model.transform(frame({"title": title, "summary": body}))
    with pytest.raises(ValueError, match="feature names should match"):
        model.transform(frame({"title": column(X[:, :4]), "body": column(X[:, 4:])}))


@pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame])
def test_a_series_is_remembered_by_its_name(frame):
    table = frame({"id": range(60), "e": X.tolist(), "other": X.tolist()})
    model = cf.CTRLMSP(6).fit(table["e"], Y)
    assert np.array_equal(model.predict(table), Y)
    assert np.array_equal(model.predict(table["e"]), Y)
    with pytest.warns(UserWarning, match="valid feature names"):
        assert np.array_equal(model.predict(table["other"]), Y)
    assert np.array_equal(cf.CTRLMSP(6).fit(table["e"].to_numpy(), Y).predict(table["e"]), Y)


def test_vectors_and_numbers_side_by_side_keep_their_type():
    rows = X.astype(np.float32)
    table = pd.DataFrame({"a": rows[:, 0], "e": list(rows[:, 1:])})
    assert check_matrix(table).dtype == np.float32
    model = cf.CTRLMSP(6).fit(table, Y)
    assert model.feature_names_in_[:2].tolist() == ["a", "e[0]"]
    assert np.array_equal(model.predict(table[["e", "a"]]), Y)


@pytest.mark.parametrize(
    "cell", [[1.0], [], None, 3.0, ["a", "b"], "[1.0 ... 2.0]", [[1.0], [2.0, 3.0]], {"0": 1}]
)
def test_a_cell_that_is_no_such_vector_is_named(cell):
    table = pd.DataFrame({"e": [[1.0, 2.0], cell, [3.0, 4.0]]})
    for rows in (table, table["e"]):
        with pytest.raises(ValueError, match="at index 1"):
            check_matrix(rows)


@pytest.mark.parametrize(
    "cells", [["2024_01", "2024_02"], ["(1,234)", "(2,500)"], np.array([1, 2], "datetime64[ns]")]
)
def test_ids_and_dates_are_no_numbers(cells):
    with pytest.raises(ValueError, match="column 'e' of X must hold real numbers"):
        check_matrix(pd.DataFrame({"e": cells}))


def test_vectors_in_a_dask_frame_are_refused():
    with pytest.raises(ValueError, match="pass a Dask array"):
        cf.CTRLMSP(6).fit(dd.from_pandas(pd.DataFrame({"e": X.tolist()}), 2), Y)
