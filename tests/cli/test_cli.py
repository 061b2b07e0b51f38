"""The `ctrlfast` command, run as a user runs it."""

import gzip
import shlex
import struct
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import scipy.io
from scipy import sparse

import ctrlfast as cf
from ctrlfast._cli import main

X, y = cf.datasets.make_subspaces(20, 16, [2, 3], alpha=0.5, random_state=0)
NAMES = np.array(["cat", "émeu"])[y]


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs a command line in a folder with X.npy and y.npy. Returns what it printed."""
    monkeypatch.chdir(tmp_path)
    np.save("X.npy", X)
    np.save("y.npy", y)

    def run(line, status=0):
        try:
            returned = main(shlex.split(line))
        except SystemExit as stop:
            returned = stop.code
        printed = capsys.readouterr()
        assert returned == status, printed.err
        return printed

    return run


@pytest.fixture
def no_matplotlib(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)


def write_idx(path, array):
    data = struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape) + array.tobytes()
    Path(path).write_bytes(gzip.compress(data) if path.endswith(".gz") else data)


def folder_contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def save(name, array):
    return lambda: np.save(name, array)


def savez(**arrays):
    return lambda: np.savez_compressed("d.npz", **arrays)


def savemat(**arrays):
    return lambda: scipy.io.savemat("d.mat", arrays, do_compression=True)


@pytest.mark.parametrize(
    ("write", "arguments", "labels"),
    [
        (save("d.npy", np.asfortranarray(X)), "d.npy y.npy", y),
        (save("d.npy", X.astype(">f8")), "d.npy y.npy", y),
        (save("d.npy", X.reshape(40, 4, 4)), "d.npy y.npy", y),
        (save("d.npy", np.moveaxis(X.reshape(40, 4, 4), 0, 2)), "d.npy y.npy --transpose", y),
        (save("a b:c.npy", NAMES[:, None]), "X.npy 'a b:c.npy'", NAMES),
        (save("d.npy", np.strings.encode(NAMES)), "X.npy d.npy", NAMES),
        (savez(X=X, y=y.astype(np.float32)), "d.npz", y),
        (savez(x_train=X, y_train=y, x_test=X[:3]), "d.npz:x_train d.npz:y_train", y),
        (savez(arr_0=X), "d.npz y.npy", y),
        (lambda: sparse.save_npz("d.npz", sparse.coo_array(X)), "d.npz y.npy", y),
        (savemat(X=X, Y=y[:, None] + 1.0), "d.mat", y + 1),
        (savemat(Y=X.T, s=y[None] * 1.0, note={"a": 1}), "d.mat:Y d.mat:s --transpose", y),
        (savemat(X=sparse.csc_array(X), y=y), "d.mat", y),
        (savemat(X=X, y=NAMES), "d.mat", NAMES),
        (savemat(X=X, y=NAMES.astype(object)), "d.mat", NAMES),
    ],
)
def test_files_as_users_hold_them_give_the_same_model(run, write, arguments, labels):
    write()
    assert run(f"fit {arguments} -d 8 -o m.ctrl").err == ""
    model, expected = cf.load("m.ctrl"), cf.CTRLMSP(8).fit(X, y).transform(X)
    codes = model.transform(X)
    assert abs(codes @ codes.T - expected @ expected.T).max() < 1e-9
    assert model.predict(X).dtype.kind == labels.dtype.kind
    assert model.predict(X).tolist() == labels.tolist()


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_idx_images_are_scaled_as_load_mnist_does(run):
    write_idx("train-images-idx3-ubyte.gz", (40 * abs(X)).astype(np.uint8).reshape(40, 4, 4))
    write_idx("train-labels-idx1-ubyte", y.astype(np.uint8))
    run("fit train-images-idx3-ubyte.gz train-labels-idx1-ubyte -o m.ctrl")
    expected = cf.CTRLMSP().fit(*cf.datasets.load_mnist("."))
    assert np.array_equal(cf.load("m.ctrl").encoder_, expected.encoder_)


@pytest.mark.parametrize("suffix", ["npy", "npz", "mat"])
def test_encode_decode_and_predict(run, suffix):
    pandas = pytest.importorskip("pandas")
    model = cf.CTRLMSP(8).fit(pandas.DataFrame(X).add_prefix("x"), pandas.Series(NAMES))
    cf.save(model.set_output(transform="pandas"), "m.ctrl")
    assert run(f"transform m.ctrl X.npy -o Z.{suffix}").err == ""
    run(f"transform m.ctrl Z.{suffix} --inverse -o back.npy")
    assert abs(np.load("back.npy") - X).max() < 1e-9
    run(f"transform m.ctrl X.npy --predict -o labels.{suffix}")
    run(f"fit X.npy labels.{suffix} -o again.ctrl")
    assert cf.load("again.ctrl").predict(X).tolist() == NAMES.tolist()


@pytest.mark.parametrize(
    ("name", "settings", "pictures"),
    [
        ("CTRLMSP", "y.npy -s solver=gdmax -s decoder-steps=2", "history report"),
        ("CTRLSSP", "-d 6", "report"),
        ("CTRLSG", "y.npy -s epochs=2 -s decoder_steps=1 -s cuda_graph=false", "history report"),
        ("CTRL", "y.npy -s epochs=2 -s hidden_size=8", "history report"),
        ("PCAGame", "-d 2", "history report"),
        ("TensorPowerPCA", "-d 4", "rate-distortion"),
        ("SpectralAutoencoder", "-s max_iter=2", "rate-distortion"),
        ("GroupCoder", "-s radius=1.5 -s smoothing=1", "rate-distortion"),
    ],
)
def test_every_model_is_fitted_and_evaluated(run, name, settings, pictures):
    pytest.importorskip("matplotlib")
    if name in ("CTRL", "CTRLSG"):
        pytest.importorskip("torch")
    np.savez("d.npz", X=X.reshape(40, 4, 4), y=y)
    run(f"fit d.npz {settings} --model {name} -o m.ctrl")
    assert name in run("info m.ctrl").out
    printed = run("evaluate m.ctrl d.npz -o out/new").out
    assert Path("out/new/report.md").read_text("utf-8") in printed
    drawn = sorted(Path("out/new").glob("*.png"))
    assert [path.stem for path in drawn] == ["decoded", *pictures.split()]
    assert all(path.read_bytes().startswith(b"\x89PNG") for path in drawn)


def test_gpu_flag_gives_the_same_codes(run, cupy, no_matplotlib):
    run("fit X.npy y.npy -d 8 --gpu -o m.ctrl")
    run("transform m.ctrl X.npy --gpu -o Z.npy")
    assert abs(np.load("Z.npy") - cf.load("m.ctrl").transform(X)).max() < 1e-12
    assert "accuracy" in run("evaluate m.ctrl X.npy y.npy --gpu").out


def test_evaluate_warns_of_labels_that_the_model_never_saw(run, no_matplotlib):
    run("fit X.npy y.npy -o m.ctrl")
    np.save("from-one.npy", y + 1)
    assert "1 of these classes, such as 2" in run("evaluate m.ctrl X.npy from-one.npy").err


def write_bytes(name, data):
    return lambda: Path(name).write_bytes(data)


MAT_7_3 = b"MATLAB 7.3 MAT-file".ljust(124) + b"\x00\x02IM".ljust(388, b"\0") + b"\x89HDF\r\n\x1a\n"


@pytest.mark.parametrize(
    ("write", "line", "message"),
    [
        (None, "fit absent.npy y.npy -o m.ctrl", "absent.npy: No such file"),
        (None, "fit X.npy -o m.ctrl", "needs labels"),
        (None, "fit y.npy y.npy -o m.ctrl", "one row per sample"),
        (None, "fit X.npy X.npy -o m.ctrl", "vector of labels"),
        (None, "fit X.npy y.npy -o X.npy", "also an input"),
        (None, "fit X.npy y.npy -o absent/m.ctrl", "cannot write"),
        (None, "fit X.npy y.npy -o report", "is a folder"),
        (None, "fit X.npy y.npy -s eps=1 -o m.ctrl", "no parameter eps"),
        (None, "fit X.npy y.npy -s eps_sq -o m.ctrl", "NAME=VALUE"),
        (None, "fit X.npy y.npy -s eps_sq=0,5 -o m.ctrl", "eps_sq must be"),
        (None, "fit X.npy y.npy --transpose -o m.ctrl", "see --transpose"),
        (None, "transform m.ctrl X.npy --transpose -o Z.npy", "see --transpose"),
        (None, "transform m.ctrl X.npy -o Z.csv", "must end in"),
        (None, "transform m.ctrl X.npy --inverse -o y.npy", "16 columns"),
        (None, "transform X.npy X.npy -o y.npy", "not a ctrlfast model"),
        (None, "evaluate m.ctrl X.npy", "needs labels"),
        (None, "evaluate m.ctrl X.npy y.npy -o X.npy", "X.npy"),
        (None, "reproduce 1 --solver exact --epochs 1", "--solver gdmax"),
        (save("d.npy", X * np.nan), "fit d.npy y.npy -o m.ctrl", "NaN"),
        (save("d.npy", X * np.nan), "evaluate m.ctrl d.npy y.npy", "NaN"),
        (save("d.npy", X * 1j), "fit d.npy y.npy -o m.ctrl", "real numbers"),
        (save("d.npy", y + 0.5), "fit X.npy d.npy -o m.ctrl", "label 0.5 at index 0"),
        (save("d.npy", y * np.nan), "fit X.npy d.npy -o m.ctrl", "label nan at index 0"),
        (save("d.npy", NAMES.astype(object)), "fit X.npy d.npy -o m.ctrl", "astype(str)"),
        (savez(X=X, y=NAMES.astype(object)), "fit d.npz -o m.ctrl", "astype(str)"),
        (savez(a=X, b=y), "fit d.npz -o m.ctrl", "It holds a, b"),
        (savemat(fea=X, gnd=y), "fit d.mat:fea d.mat:y -o m.ctrl", "It holds fea, gnd"),
        (savemat(X={"data": X}, y=y), "fit d.mat -o m.ctrl", "struct"),
        (write_bytes("d.mat", MAT_7_3), "fit d.mat -o m.ctrl", "save(..., '-v7')"),
        (write_bytes("d.csv", b"1,2\n3,4\n"), "fit d.csv y.npy -o m.ctrl", "name a .npy"),
        (write_bytes("d.npy", b""), "fit d.npy y.npy -o m.ctrl", "damaged"),
        (write_bytes("d.npz", b"1,2\n3,4\n"), "fit d.npz -o m.ctrl", "damaged"),
        (write_bytes("d.mat", b"1,2\n3,4\n"), "fit d.mat -o m.ctrl", "damaged"),
        (write_bytes("d-idx3-ubyte", b"\0\0\x08"), "fit d-idx3-ubyte y.npy -o m.ctrl", "IDX"),
    ],
)
def test_errors_are_one_line_and_lose_nothing(run, no_matplotlib, write, line, message):
    run("fit X.npy y.npy -d 8 -o m.ctrl")
    Path("report").mkdir()
    Path("report/report.md").write_text("an earlier report")
    if write:
        write()
    before = folder_contents()
    [error] = run(line, status=1).err.splitlines()
    assert error.startswith("ctrlfast: error: ")
    assert message in error
    assert folder_contents() == before


def test_interruption_and_bad_usage(run, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(cf.CTRLMSP, "fit", interrupt)
    assert run("fit X.npy y.npy -o m.ctrl", status=130).err == "ctrlfast: error: interrupted\n"
    [error] = run("fit X.npy", status=2).err.splitlines()
    assert "--out" in error


def test_demo_runs_without_extras_and_names_the_one_for_plots(run, no_matplotlib):
    printed = run("demo")
    [warning] = printed.err.splitlines()
    assert "'plot' extra" in warning
    assert cf.info()["cpu_isa"] in printed.out.splitlines()[0]
    assert "3.961864" in printed.out
    accuracies = [line.split("|")[2] for line in printed.out.splitlines() if "accuracy" in line]
    assert len(accuracies) == 3
    assert all(float(accuracy) > 0.9 for accuracy in accuracies)
    assert Path("demo/report.md").read_text("utf-8") in printed.out


def test_module_runs_as_the_command():
    done = subprocess.run([sys.executable, "-m", "ctrlfast", "info"], capture_output=True)
    assert done.returncode == 0
    assert cf.__version__.encode() in done.stdout
