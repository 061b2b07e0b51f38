"""`save`, `load`, and the file under them."""

import json
import os
import pickle
import zipfile

import numpy as np
import pytest
from scipy import sparse
from sklearn.decomposition import PCA
from sklearn.exceptions import NotFittedError

import ctrlfast as cf
from ctrlfast._io.archive import read_tree, write_tree
from ctrlfast._io.saving import ESTIMATORS
from saved_models import LABELS, X, make_model, outputs


@pytest.fixture
def path(tmp_path):
    return tmp_path / "modèle 1.ctrl"


def assert_same(left, right):
    assert type(left) is type(right)
    if isinstance(left, dict):
        assert_same(list(left.items()), list(right.items()))
    elif isinstance(left, list | tuple):
        for pair in zip(left, right, strict=True):
            assert_same(*pair)
    elif isinstance(left, np.ndarray):
        assert left.dtype == right.dtype
        assert np.array_equal(left, right)
    else:
        assert repr(left) == repr(right)


def rewrite(path, change):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    members["header.json"] = change(members["header.json"].decode())
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in members.items():
            archive.writestr(name, data)


@pytest.mark.parametrize("name", ESTIMATORS)
def test_round_trip_keeps_names_labels_and_generators(name, path):
    pandas = pytest.importorskip("pandas")
    frame = pandas.DataFrame(X, columns=[f"größe {i}" for i in range(X.shape[1])])
    model = make_model(name)
    if "random_state" in model.get_params():
        model.set_params(random_state=np.random.RandomState(3))
    if transforms := hasattr(model, "transform"):
        model.set_output(transform="pandas")
    model.fit(frame, pandas.Series(LABELS))
    cf.save(model, path)
    loaded = cf.load(path)
    assert type(loaded) is type(model)
    assert_same(loaded.feature_names_in_, model.feature_names_in_)
    assert not transforms or loaded.transform(frame).equals(model.transform(frame))
    assert_same(outputs(loaded, frame), outputs(model, frame))
    assert_same(*(outputs(m.fit(frame, LABELS), frame) for m in (loaded, model)))


@pytest.mark.parametrize("name", ESTIMATORS)
def test_model_fitted_on_the_device_serves_both_sides(name, path, cupy):
    model = make_model(name)
    if "device" in model.get_params():
        model.set_params(device="cpu")
    model.fit(cupy.asarray(X), LABELS)
    method = "transform" if hasattr(model, "transform") else "score_samples"
    expected = getattr(model, method)(cupy.asarray(X)).get()
    cf.save(model, path)
    loaded = cf.load(path)
    assert not any(isinstance(value, cupy.ndarray) for value in vars(loaded).values())
    assert abs(getattr(loaded, method)(X) - expected).max() < 1e-6
    assert abs(getattr(loaded, method)(cupy.asarray(X)).get() - expected).max() < 1e-6


def test_a_stream_goes_on_after_loading(path):
    cf.save(make_model("CTRLMSP").partial_fit(X[::2], LABELS[::2]), path)
    resumed = cf.load(path).partial_fit(X[1::2], LABELS[1::2])
    whole = (
        make_model("CTRLMSP").partial_fit(X[::2], LABELS[::2]).partial_fit(X[1::2], LABELS[1::2])
    )
    assert np.array_equal(resumed.encoder_, whole.encoder_)


def test_own_networks_get_their_weights_through_into(path):
    torch = pytest.importorskip("torch")

    def build(width=3, **settings):
        return cf.CTRLSG(encoder=torch.nn.Linear(X.shape[1], width), **settings)

    model = build(epochs=2, decoder_steps=1, device=torch.device("cpu")).fit(X, LABELS)
    cf.save(model, path)
    with pytest.raises(ValueError, match=r"into=CTRLSG\(encoder=...\)"):
        cf.load(path)
    with pytest.raises(TypeError, match="holds a CTRLSG"):
        cf.load(path, into=cf.CTRLMSP())
    wrong = build(width=4)
    with pytest.raises(ValueError, match="do not fit"):
        cf.load(path, into=wrong)
    assert not hasattr(wrong, "encoder_")
    into = build()
    assert cf.load(path, into=into) is into
    assert (into.epochs, into.device) == (2, "cpu")
    assert np.array_equal(into.transform(X), model.transform(X))


def test_trees_come_back_with_their_types(path):
    tree = {
        "numbers": [None, True, 2**100, -0.0, float("nan"), -float("inf"), np.float32(0.1)],
        "text": ("", "naïve\0", np.str_("x"), {"array": "0.npy"}),
        "arrays": [np.zeros((0, 3)), np.array(2), np.eye(3, dtype=">f4")[::2], np.array(["é"])],
        "objects": np.array([["a", 1], [None, 2.5]], object),
        (1, 2): {3: []},
    }
    write_tree(path, tree, kind="test")
    assert_same(read_tree(path, kind="test"), tree)
    with np.load(path) as archive:
        assert json.loads(archive["header.json"])["version"] == 3
    generator = np.random.default_rng(0)
    write_tree(path, generator, kind="test")
    assert read_tree(path, kind="test").random() == generator.random()


def test_no_damaged_byte_goes_unnoticed(path):
    tree = {"weights": np.arange(3.0), "name": "a"}
    write_tree(path, tree, kind="test")
    whole = path.read_bytes()
    refused = 0
    for at in range(len(whole)):
        path.write_bytes(whole[:at])
        with pytest.raises(ValueError, match=r"damaged|not a ctrlfast"):
            read_tree(path, kind="test")
        path.write_bytes(whole[:at] + bytes([whole[at] ^ 0x11]) + whole[at + 1 :])
        try:
            # Some bytes, such as dates, carry nothing.
            assert_same(read_tree(path, kind="test"), tree)
        except ValueError:
            refused += 1
    assert refused > len(whole) / 2


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 3', '"version": 4', "file format 4.*upgrade"),
        ('"CTRLSSP"', '"Later"', "Later.*upgrade"),
        ('"epochs"', '"later"', "later.*upgrade"),
        ('"model"', '"checkpoint"', "holds a checkpoint"),
        ('"format": "ctrlfast"', '"format": "other"', "not a ctrlfast model"),
        ('"0.npy"', '"absent.npy"', "damaged"),
        ('"state"', '"other"', "damaged"),
    ],
)
def test_newer_and_altered_files_are_refused(path, old, new, message):
    cf.save(cf.CTRLSSP(4).fit(X), path)
    rewrite(path, lambda header: header.replace(old, new))
    with pytest.raises(ValueError, match=message):
        cf.load(path)


def test_foreign_files_are_refused(path):
    for write in (lambda file: pickle.dump({}, file), lambda file: np.savez(file, X=X)):
        with path.open("wb") as file:
            write(file)
        with pytest.raises(ValueError, match="not a ctrlfast model"):
            cf.load(path)


def test_failed_save_keeps_the_old_file(path, monkeypatch):
    def disk_full(_):
        raise OSError("No space left on device")

    model = cf.CTRLSSP(4).fit(X)
    path.write_bytes(b"earlier")
    with pytest.raises(NotFittedError):
        cf.save(cf.CTRLSSP(), path)
    with pytest.raises(TypeError, match="not PCA"):
        cf.save(PCA().fit(X), path)
    with pytest.raises(TypeError, match="set in model/params/rank"):
        cf.save(cf.CTRLSSP(4).fit(X).set_params(rank={1}), path)
    monkeypatch.setattr(os, "fsync", disk_full)
    with pytest.raises(OSError, match="No space"):
        cf.save(model, path)
    assert [file.read_bytes() for file in path.parent.iterdir()] == [b"earlier"]


@pytest.mark.parametrize("kind", [sparse.csr_array, sparse.csr_matrix])
def test_sparse_matrices_come_back_and_their_indices_are_checked(kind, path):
    matrix = kind(np.triu(np.arange(12, dtype=np.float32).reshape(3, 4)))
    write_tree(path, matrix, kind="test")
    loaded = read_tree(path, kind="test")
    assert type(loaded) is kind
    assert_same(loaded.toarray(), matrix.toarray())
    matrix.indices[0] = 4
    write_tree(path, matrix, kind="test")
    with pytest.raises(ValueError, match="damaged"):
        read_tree(path, kind="test")
