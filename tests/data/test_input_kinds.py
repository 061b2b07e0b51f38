"""Every estimator gives the same result for the same rows, whatever holds them."""

import functools
import io
import tracemalloc

import numpy as np
import pytest
from scipy import sparse
from sklearn.base import clone

import ctrlfast as cf
from ctrlfast._data.rows import gather_rows, take_rows
from ctrlfast._data.stored import StoredRows
from ctrlfast._data.validation import check_matrix, comparable_labels, host_labels

pd, pl, pa, h5py, zarr, torch, da, dd = map(
    pytest.importorskip,
    ["pandas", "polars", "pyarrow", "h5py", "zarr", "torch", "dask.array", "dask.dataframe"],
)

X, Y = cf.datasets.make_subspaces(20, 8, [2, 2, 2], alpha=1, random_state=0)
NAMES = [f"c{i}" for i in range(8)]
ESTIMATORS = {
    "CTRLMSP": lambda: cf.CTRLMSP(6),
    "CTRLSSP": lambda: cf.CTRLSSP(6),
    "PCAGame": lambda: cf.PCAGame(3, random_state=0),
    "TensorPowerPCA": lambda: cf.compression.TensorPowerPCA(3),
    "GDMax": lambda: cf.CTRLMSP(6, solver="gdmax", epochs=1, decoder_steps=1, random_state=0),
    "CTRLSG": lambda: cf.CTRLSG(epochs=1, warmup_epochs=0, decoder_steps=1, random_state=0),
    "CTRL": lambda: cf.CTRL(epochs=1, warmup_epochs=0, hidden_size=8, random_state=0),
    "GroupCoder": lambda: cf.compression.GroupCoder(radius=1.5, smoothing=1, random_state=0),
    "SpectralAutoencoder": lambda: cf.compression.SpectralAutoencoder(max_iter=2, random_state=0),
}


def hdf5(array, **options):
    return h5py.File(io.BytesIO(), "w").create_dataset("X", data=array, **options)


def zarr_array(array):
    return zarr.create_array({}, data=array, chunks=(16, *array.shape[1:]))


FRAMES = {
    "pandas": pd.DataFrame,
    "nullable": lambda columns: pd.DataFrame(columns).convert_dtypes(),
    "pandas-arrow": lambda columns: pd.DataFrame(columns).convert_dtypes(dtype_backend="pyarrow"),
    "polars": pl.DataFrame,
    "lazy-polars": pl.LazyFrame,
    "arrow": pa.table,
    "arrow-batch": pa.record_batch,
    "dask-frame": lambda columns: dd.from_pandas(pd.DataFrame(columns).convert_dtypes(), 3),
}
ARRAYS = {
    "hdf5": hdf5,
    "hdf5-chunks": functools.partial(hdf5, chunks=(7, 3), compression="gzip"),
    "zarr": zarr_array,
    "dask": lambda rows: da.from_array(rows, (25, 5)),
    "tensor": lambda rows: torch.tensor(rows, requires_grad=True),
    "unmasked": np.ma.masked_invalid,
    "list": np.ndarray.tolist,
}
VECTORS = {
    "pandas": pd.Series,
    "nullable": lambda y: pd.Series(y).convert_dtypes(),
    "categorical": pd.Categorical,
    "objects": lambda y: np.array(y, object),
    "polars": pl.Series,
    "arrow": pa.array,
    "dask": lambda y: dd.from_pandas(pd.Series(y).convert_dtypes(), 2),
    "list": list,
}


def pairs(kinds, few):
    """Every kind with two estimators, and the others with a few kinds."""
    return [
        (name, kind)
        for name in ESTIMATORS
        for kind in (kinds if name in ("CTRLMSP", "PCAGame") else few)
    ]


def columns_of(rows):
    return {name: column.tolist() for name, column in zip(NAMES, rows.T, strict=True)}


def products(model, rows):
    """Inner products of codes, which do not depend on the signs of axes."""
    Z = np.asarray(model.transform(rows), float)
    return Z @ Z.T


@functools.cache
def expected(name):
    return products(ESTIMATORS[name]().fit(X, Y), X)


@pytest.mark.parametrize(("name", "kind"), pairs(ARRAYS, ["hdf5-chunks", "dask"]))
def test_arrays_of_every_kind_give_the_same_model(name, kind, monkeypatch):
    monkeypatch.setattr("ctrlfast._data.stored._SLAB_ENTRIES", 1)
    monkeypatch.setattr("ctrlfast._data.stored._MIN_SLAB_ROWS", 25)
    rows = ARRAYS[kind](X)
    model = ESTIMATORS[name]().fit(rows, Y)
    np.testing.assert_allclose(products(model, rows), expected(name), atol=1e-6, equal_nan=False)


@pytest.mark.parametrize(("name", "kind"), pairs(FRAMES, ["polars", "dask-frame"]))
def test_frames_keep_their_names_and_refuse_another_order(name, kind):
    columns = columns_of(X)
    frame = FRAMES[kind](columns)
    model = ESTIMATORS[name]().fit(frame, Y)
    assert model.feature_names_in_.tolist() == NAMES
    np.testing.assert_allclose(products(model, frame), expected(name), atol=1e-6, equal_nan=False)
    with pytest.raises(ValueError, match="same order"):
        model.transform(FRAMES[kind](dict(reversed(columns.items()))))


@pytest.mark.parametrize("kind", ["polars", "arrow", "dask-frame", "hdf5-chunks", "tensor"])
def test_clusters_of_every_kind(kind):
    rows = FRAMES[kind](columns_of(X)) if kind in FRAMES else ARRAYS[kind](X)
    model = cf.SubspaceClustering(3, ridge=0.01, n_neighbors=8, random_state=0).fit(rows)
    assert cf.metrics.clustering_accuracy(Y, model.labels_) == 1
    assert np.array_equal(np.asarray(model.predict(rows)), model.labels_)
    if kind in FRAMES:
        with pytest.raises(ValueError, match="same order"):
            model.predict(FRAMES[kind](dict(reversed(columns_of(X).items()))))


@pytest.mark.parametrize("output", ["pandas", "polars"])
@pytest.mark.parametrize("name", ["CTRLMSP", "CTRLSSP", "CTRLSG", "PCAGame", "TensorPowerPCA"])
def test_codes_in_another_order_are_refused(name, output):
    model = ESTIMATORS[name]().set_output(transform=output).fit(X, Y)
    Z = model.transform(X)
    assert abs(model.inverse_transform(Z) - model.inverse_transform(Z.to_numpy())).max() < 1e-6
    with pytest.raises(ValueError, match="same order"):
        model.inverse_transform(Z[list(Z.columns)[::-1]])


@pytest.mark.parametrize("kind", ["lazy-polars", "arrow", "dask-frame", "hdf5", "dask", "tensor"])
def test_measures_take_every_kind(kind):
    rows = FRAMES[kind](columns_of(X)) if kind in FRAMES else ARRAYS[kind](X)
    assert cf.metrics.evaluate(cf.CTRLMSP(6).fit(rows, Y), rows, Y).accuracy == 1
    model = cf.PCAGame(3, random_state=0).fit(rows)
    assert cf.compression.reconstruction_loss(model, rows) == pytest.approx(-model.score(rows))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", ESTIMATORS)
def test_subnormal_rows_give_finite_codes_or_say_to_scale(name, dtype):
    rows = (X * np.finfo(dtype).tiny / 100).astype(dtype)
    try:
        outcome = np.isfinite(ESTIMATORS[name]().fit(rows, Y).transform(rows)).all()
    except ValueError as error:
        outcome = "scale" in str(error)
    assert outcome


@pytest.mark.parametrize("kind", FRAMES)
def test_boolean_and_integer_columns_are_numbers(kind):
    frame = FRAMES[kind]({"a": [True, False, True], "b": [1, 2, 3], "c": [0.5, 1.5, 2.5]})
    np.testing.assert_array_equal(check_matrix(frame), [[1, 1, 0.5], [0, 2, 1.5], [1, 3, 2.5]])


@pytest.mark.parametrize("kind", FRAMES)
def test_a_missing_value_or_a_text_column_is_named(kind):
    with pytest.raises(ValueError, match="missing value"):
        cf.CTRLSSP().fit(FRAMES[kind]({"a": [1.5, 2, 3], "b": [1, None, 3]}))
    with pytest.raises(ValueError, match=r"column 'who'.*real numbers"):
        cf.CTRLSSP().fit(FRAMES[kind]({"a": [1.5, 2, 3], "who": ["x", "y", "z"]}))


@pytest.mark.parametrize("kind", VECTORS)
@pytest.mark.parametrize("names", [[7, 2**60, 2**60 + 1], ["NA", "b", "c"]])
def test_labels_of_every_kind(kind, names):
    labels = [names[j] for j in Y]
    model = cf.CTRLMSP(6).fit(X, VECTORS[kind](labels))
    assert model.predict(X).tolist() == labels
    with pytest.raises(ValueError, match=r"missing label.*index 5"):
        model.fit(X, VECTORS[kind]([*labels[:5], None, *labels[6:]]))


@pytest.mark.parametrize("missing", [np.nan, pd.NA])
@pytest.mark.parametrize("other", ["a", 1])
def test_a_missing_label_in_a_list_is_no_class(missing, other):
    with pytest.raises(ValueError, match=r"missing label.*index 1"):
        host_labels([other, missing, other])


def test_stored_labels():
    assert host_labels(hdf5(["é", "b"], dtype=h5py.string_dtype())).tolist() == ["é", "b"]
    assert host_labels(zarr_array(Y)).tolist() == Y.tolist()
    assert host_labels(torch.tensor(Y).bfloat16()).tolist() == Y.tolist()


def test_integer_labels_of_mixed_types_stay_apart():
    big = 2**60
    assert host_labels([np.int64(big), np.uint64(big + 1)]).tolist() == [big, big + 1]
    pair = comparable_labels(np.array([-1, big]), np.array([big + 1], np.uint64))
    assert np.union1d(*pair).tolist() == [-1, big, big + 1]
    with pytest.raises(ValueError, match="no integer type"):
        host_labels([-1, 2**63])
    with pytest.raises(ValueError, match="mixes strings"):
        host_labels([1, "1"])


@pytest.mark.parametrize("name", ESTIMATORS)
def test_masked_entries_are_refused(name):
    masked = np.ma.masked_equal(X, X[3, 3])
    for rows in (masked, da.from_array(masked, 30, asarray=False)):
        with pytest.raises(ValueError, match="masked"):
            ESTIMATORS[name]().fit(rows, Y)
    with pytest.raises(ValueError, match="y has masked"):
        host_labels(np.ma.masked_equal(Y, 1))


@pytest.mark.parametrize(
    ("name", "dtype"), pairs(["float16", "bfloat16", "float8_e4m3fn"], ["bfloat16"])
)
def test_tensors_of_any_floating_type(name, dtype):
    tensor = torch.tensor(X).to(getattr(torch, dtype))
    model, rows = ESTIMATORS[name](), tensor.float().numpy()
    reference = products(clone(model).fit(rows, Y), rows)
    found = products(model.fit(tensor, Y), tensor)
    np.testing.assert_allclose(found, reference, atol=0.02, equal_nan=False)


def test_sparse_tensors_and_frames_stay_sparse():
    frame = pd.DataFrame(X).astype(pd.SparseDtype(float, 0))
    for rows in (torch.tensor(X).to_sparse(), frame):
        checked = check_matrix(rows, large=True)
        assert sparse.issparse(checked)
        np.testing.assert_array_equal(checked.toarray(), X)


@pytest.mark.parametrize("kind", ["hdf5", "hdf5-chunks", "zarr", "dask"])
def test_stored_rows_in_any_order(kind, monkeypatch):
    monkeypatch.setattr("ctrlfast._data.stored._GAP_BYTES", 1)
    rows = check_matrix(ARRAYS[kind](X), large=True)
    for index in (np.array([59, 3, 3, 40, 59, 0]), slice(5, 50, 7), slice(10, 20), Y == 1):
        np.testing.assert_array_equal(take_rows(rows, index), X[index])
    if isinstance(rows, StoredRows):
        with pytest.raises(IndexError):
            gather_rows(rows, np.array([60]))


@pytest.mark.parametrize("name", ["CTRLMSP", "CTRLSSP", "PCAGame"])
def test_stored_rows_are_never_held_whole(name, monkeypatch):
    monkeypatch.setattr("ctrlfast._data.stored._SLAB_ENTRIES", 2**15)
    rows, labels = cf.datasets.make_subspaces(12_000, 96, [2, 2, 2], random_state=0)
    stored, model = hdf5(rows), ESTIMATORS[name]()
    tracemalloc.start()
    try:
        model.fit(stored, labels).transform(stored)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < rows.nbytes / 3


@pytest.mark.parametrize("name", ESTIMATORS)
def test_a_bad_stored_entry_is_reported(name):
    with pytest.raises(ValueError, match="NaN or infinity"):
        ESTIMATORS[name]().fit(hdf5(np.where(X[-1, -1] == X, np.nan, X)), Y)
