"""The `ctrlfast` command, run as a user runs it."""

import gzip
import os
import struct
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import scipy.io
from command_line import NAMES, X, assert_the_clean_model, refusal, y
from scipy import sparse

import ctrlfast as cf


def write_idx(path, array):
    data = struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape) + array.tobytes()
    Path(path).write_bytes(gzip.compress(data) if path.endswith(".gz") else data)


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
    assert_the_clean_model("m.ctrl", labels)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_idx_images_are_scaled_as_load_mnist_does(run):
    write_idx("train-images-idx3-ubyte.gz", (40 * abs(X)).astype(np.uint8).reshape(40, 4, 4))
    write_idx("train-labels-idx1-ubyte", y.astype(np.uint8))
    run("fit train-images-idx3-ubyte.gz train-labels-idx1-ubyte -o m.ctrl")
    expected = cf.CTRLMSP().fit(*cf.datasets.load_mnist("."))
    assert np.array_equal(cf.load("m.ctrl").encoder_, expected.encoder_)


@pytest.mark.parametrize("suffix", ["npy", "npz", "mat", "csv", "TSV", "parquet"])
def test_encode_decode_and_predict(run, suffix):
    pytest.importorskip("pyarrow")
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
        (None, "fit X.npy y.npy -s eps=1 -o m.ctrl", "Invalid parameter 'eps'"),
        (None, "fit X.npy y.npy -s eps_sq -o m.ctrl", "NAME=VALUE"),
        (None, "fit X.npy y.npy -s eps_sq=0,5 -o m.ctrl", "eps_sq must be"),
        (None, "fit X.npy y.npy --transpose -o m.ctrl", "see --transpose"),
        (None, "transform m.ctrl X.npy --transpose -o Z.npy", "see --transpose"),
        (None, "transform m.ctrl X.npy -o Z.xlsx", "must end in"),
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
        (savemat(X={"data": X}, y=y), "fit d.mat -o m.ctrl", "It holds X.data, y"),
        (write_bytes("d.xlsx", b"PK"), "fit d.xlsx y.npy -o m.ctrl", "name a .npy"),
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
    assert message in refusal(run, line)


def test_interruption_and_bad_usage(run, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(cf.CTRLMSP, "fit", interrupt)
    assert run("fit X.npy y.npy -o m.ctrl", status=130).err == "ctrlfast: error: interrupted\n"
    [error] = run("fit X.npy", status=2).err.splitlines()
    assert "--out" in error
    assert "--seed" in run("reproduce 1 --seed -1", status=2).err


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


@pytest.mark.parametrize(
    ("line", "closed", "status"),
    [("--help", "stdout", 1), ("--version", "stdout", 1), ("nonsense", "stderr", 2)],
)
def test_a_reader_that_has_gone_ends_the_command_quietly(line, closed, status):
    reader, writer = os.pipe()
    os.close(reader)
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, closed: writer}
    buffered = {**os.environ, "PYTHONUNBUFFERED": ""}
    done = subprocess.run([sys.executable, "-m", "ctrlfast", line], env=buffered, **streams)
    os.close(writer)
    assert (done.returncode, done.stdout or b"", done.stderr or b"") == (status, b"", b"")


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_a_full_disk_behind_the_output_is_one_line(run, monkeypatch):
    with open("/dev/full", "w") as full, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", full)
        assert "No space left" in refusal(run, "info")


def test_labels_need_not_fit_the_terminals_encoding(run, monkeypatch):
    np.save("names.npy", NAMES)
    run("fit X.npy names.npy -o m.ctrl")
    with open("printed", "w", encoding="ascii") as out, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", out)
        run("info m.ctrl")
    assert "xe9meu" in Path("printed").read_text()
