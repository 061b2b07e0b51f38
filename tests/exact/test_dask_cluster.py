"""Dask arrays, on two worker processes that listen on loopback only."""

import os
import pickle

import numpy as np
import pytest

import ctrlfast as cf
from planted import assert_close, assert_same_model, subspaces

dask = pytest.importorskip("dask")
da = pytest.importorskip("dask.array")
distributed = pytest.importorskip("distributed")


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with distributed.LocalCluster(
        n_workers=2,
        threads_per_worker=1,
        processes=True,
        host="127.0.0.1",
        dashboard_address=None,
        # The scheduler serves its health page even with no dashboard: give it a free port.
        scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
        local_directory=tmp_path_factory.mktemp("workers"),
    ) as running:
        yield running


@pytest.fixture
def client(cluster):
    with distributed.Client(cluster) as connected:
        connected.wait_for_workers(2, timeout=120)
        yield connected


def stored(X, folder, on_read):
    """X as twelve files that only workers read. Each read first calls `on_read(block)`."""
    client_pid = os.getpid()

    def read(index):
        assert os.getpid() != client_pid
        on_read(index)
        return np.load(folder / f"{index}.npy")

    blocks = []
    for index, rows in enumerate(np.split(X, 12)):
        np.save(folder / f"{index}.npy", rows)
        blocks.append(da.from_delayed(dask.delayed(read)(index), rows.shape, rows.dtype))
    return da.concatenate(blocks)


@pytest.mark.parametrize("sketch_size", [None, 20])
def test_workers_send_only_sums_and_validation_rows(client, tmp_path, sketch_size, monkeypatch):
    X, y = subspaces(2000, noise=0.01)
    rows = stored(X, tmp_path, lambda index: None)
    received, gather = [], client.gather

    def measured_gather(*args, **kwargs):
        result = gather(*args, **kwargs)
        received.append(len(pickle.dumps(result)))
        return result

    monkeypatch.setattr(client, "gather", measured_gather)
    model = cf.CTRLMSP(40, sketch_size=sketch_size).fit(rows, da.from_array(y, chunks=700))
    codes = model.transform(rows)
    assert 0 < sum(received) < X.nbytes / 24 + X[:1024].nbytes
    local = cf.CTRLMSP(40, sketch_size=sketch_size).fit(X, y)
    assert_same_model(model, local)
    assert isinstance(codes, da.Array)
    assert_close(codes.compute(), local.transform(X))


def test_losing_a_worker_midway_changes_nothing(client, tmp_path):
    X, y = subspaces(noise=0.01)

    def die_once(index):
        (tmp_path / f"read-{index}-{os.getpid()}").touch()
        if len(list(tmp_path.glob(f"read-*-{os.getpid()}"))) >= 4:
            try:
                (tmp_path / "died").touch(exist_ok=False)
            except FileExistsError:
                return
            os._exit(1)

    model = cf.CTRLMSP(40, sketch_size=20).fit(stored(X, tmp_path, die_once), y)
    assert (tmp_path / "died").exists()
    assert len(list(tmp_path.glob("read-*"))) > 12
    assert model.class_count_.tolist() == [60, 60, 60]
    assert_same_model(model, cf.CTRLMSP(40, sketch_size=20).fit(X, y))


@pytest.fixture
def in_process():
    with dask.config.set(scheduler="synchronous"):
        yield


@pytest.mark.usefixtures("in_process")
@pytest.mark.parametrize("chunks", [(50, 20), ((100, 0, 80), (50,)), -1], ids=str)
def test_any_chunks_and_string_labels(chunks):
    X, y = subspaces()
    y = np.array(["b", "c", "a"])[y]
    rows = da.from_array(X, chunks=chunks)
    model = cf.CTRLMSP(40).partial_fit(X[:9], y[:9]).partial_fit(rows[9:], y[9:].tolist())
    assert_same_model(model, cf.CTRLMSP(40).fit(X, y))
    assert model.predict(rows).compute().tolist() == y.tolist()
    assert model.score(rows, da.from_array(y)) == 1
    assert_close(model.inverse_transform(model.transform(rows)).compute(), X)


@pytest.mark.usefixtures("in_process")
def test_unknown_chunk_sizes():
    X, y = subspaces()
    rows, labels = da.from_array(X, chunks=(50, 30)), da.from_array(y, chunks=50)
    model = cf.CTRLMSP(40).fit(rows[labels > 0], labels[labels > 0])
    assert_same_model(model, cf.CTRLMSP(40).fit(X[y > 0], y[y > 0]))
    assert_close(model.transform(rows[labels > 0]).compute(), model.transform(X[y > 0]))


@pytest.mark.usefixtures("in_process")
def test_bad_dask_input():
    X, y = subspaces()
    X[100, 3] = np.inf
    rows = da.from_array(X, chunks=(50, -1))
    with pytest.raises(ValueError, match="NaN or infinity"):
        cf.CTRLMSP().fit(rows, y)
    with pytest.raises(ValueError, match="180 rows but y has 179"):
        cf.CTRLMSP().fit(rows, y[1:])


@pytest.mark.usefixtures("in_process")
def test_gdmax_and_evaluate_read_dask_rows():
    X, y = subspaces()
    rows, labels = da.from_array(X, chunks=(50, -1)), da.from_array(y)
    options = {"solver": "gdmax", "epochs": 1, "decoder_steps": 2, "random_state": 0}
    model = cf.CTRLMSP(40, **options).fit(rows, labels)
    assert_same_model(model, cf.CTRLMSP(40, **options).fit(X, y))
    lazy, plain = cf.metrics.evaluate(model, rows, labels), cf.metrics.evaluate(model, X, y)
    assert (lazy.accuracy, lazy.rate_reduction) == pytest.approx(
        (plain.accuracy, plain.rate_reduction)
    )
