"""Files that hold several arrays: HDF5, MATLAB, safetensors and PyTorch."""

import argparse
import sys
from pathlib import Path

import numpy as np
import pytest
import scipy.io
from command_line import NAMES, X, assert_the_clean_model, refusal, y
from scipy import sparse

import ctrlfast as cf

h5py, torch, safetensors = map(pytest.importorskip, ["h5py", "torch", "safetensors.torch"])

# As in Hopkins155: coordinates by points by frames.
TRACKS = np.moveaxis(X.reshape(40, 2, 8), 0, 1)


def hdf5(arrays, **options):
    with h5py.File("d.h5", "w") as file:
        for name, array in arrays.items():
            file.create_dataset(name, data=array, **options)


def mat(**variables):
    scipy.io.savemat("d.mat", variables)


def mat_7_3(**variables):
    with h5py.File("d.mat", "w", userblock_size=512) as file:
        for name, value in variables.items():
            store_as_matlab(file, name, value)
    with open("d.mat", "r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\x00\x02IM")


def store_as_matlab(group, name, value):
    if isinstance(value, dict):
        node, kind = group.create_group(name), "struct"
        for field, inner in value.items():
            store_as_matlab(node, field, inner)
    elif sparse.issparse(value):
        node, kind = group.create_group(name), "double"
        node.update(data=value.data, ir=value.indices.astype("u8"), jc=value.indptr.astype("u8"))
        node.attrs["MATLAB_sparse"] = np.uint64(value.shape[0])
    elif value.dtype == object:
        refs = group.file.require_group("#refs#")
        cells = [store_as_matlab(refs, f"{name}{i}", np.atleast_1d(v)) for i, v in enumerate(value)]
        node, kind = group.create_dataset(name, data=[cells], dtype=h5py.ref_dtype), "cell"
    elif value.dtype.kind == "U":
        width = max(map(len, value))
        codes = np.uint16([list(map(ord, text.ljust(width))) for text in value])
        node, kind = group.create_dataset(name, data=codes.T), "char"
    else:
        node, kind = group.create_dataset(name, data=np.atleast_2d(value).T), "double"
    node.attrs["MATLAB_class"] = np.bytes_(kind)
    return node.ref


def views():
    cells = np.empty(2, object)
    cells[:] = [X[:, :3], X]
    return cells


@pytest.mark.parametrize("save", [mat, mat_7_3])
@pytest.mark.parametrize(
    ("variables", "arguments", "labels"),
    [
        ({"X": X, "y": y + 1.0}, "d.mat", y + 1),
        ({"X": sparse.csc_array(X), "y": NAMES}, "d.mat", NAMES),
        ({"X": X, "y": NAMES.astype(object)}, "d.mat", NAMES),
        ({"X": views(), "y": y.astype(object)}, "d.mat:X.2 d.mat", y),
        ({"s": {"in": {"X": X.T}, "c": y}}, "d.mat:s.in.X d.mat:s.c --transpose", y),
        ({"x": TRACKS, "y": TRACKS, "s": y}, "d.mat d.mat:s --sample-axis 1", y),
    ],
)
def test_matlab_files_of_both_kinds(run, save, variables, arguments, labels):
    save(**variables)
    assert run(f"fit {arguments} -d 8 -o m.ctrl").err == ""
    assert_the_clean_model("m.ctrl", labels)


def test_an_array_of_structs(run):
    mat(s=np.array([(X[:, :3], y), (X, y)], [("X", object), ("c", object)]))
    assert run("fit d.mat:s.2.X d.mat:s.1.c -d 8 -o m.ctrl").err == ""
    assert_the_clean_model("m.ctrl", y)


TENSORS = {"X": torch.tensor(X), "y": torch.tensor(y)}
FLOAT8 = {"X": TENSORS["X"].to(torch.float8_e4m3fn)}


@pytest.mark.parametrize(
    ("write", "arguments", "labels"),
    [
        (lambda: hdf5({"X": X, "y": NAMES.astype(object)}), "d.h5", NAMES),
        (lambda: hdf5({"a/b.c": X, "a/y": y}), "d.h5:/a/b.c d.h5:a.y", y),
        (lambda: hdf5({"only": X.astype(">f8")}), "d.h5 y.npy", y),
        (lambda: safetensors.save_file(TENSORS, "d.safetensors"), "d.safetensors", y),
        (lambda: torch.save(TENSORS, "d.pt"), "d.pt", y),
        (lambda: torch.save(TENSORS["X"].clone().requires_grad_(), "d.PTH"), "d.PTH y.npy", y),
        (lambda: torch.save((TENSORS["X"], NAMES.tolist()), "d.pt"), "d.pt:0 d.pt:1", NAMES),
        (lambda: torch.save({"train": TENSORS}, "d.pt"), "d.pt:train.X d.pt:train.y", y),
    ],
)
def test_other_files_give_the_clean_model(run, write, arguments, labels):
    write()
    assert run(f"fit {arguments} -d 8 -o m.ctrl").err == ""
    assert_the_clean_model("m.ctrl", labels)


@pytest.mark.parametrize(("save", "name"), [(torch.save, "d.pt"), (None, "d.safetensors")])
def test_bfloat16(run, save, name):
    rows = TENSORS["X"].bfloat16()
    (save or safetensors.save_file)({"X": rows}, name)
    run(f"fit {name} -m PCAGame -d 2 -o m.ctrl")
    assert abs(cf.load("m.ctrl").mean_ - rows.double().numpy().mean(axis=0)).max() < 1e-12


@pytest.mark.parametrize(
    ("write", "name"),
    [
        (lambda: hdf5({"X": TRACKS}, chunks=(1, 6, 3), compression="gzip"), "d.h5"),
        (lambda: mat_7_3(X=TRACKS), "d.mat"),
        (lambda: np.save("d.npy", TRACKS), "d.npy"),
    ],
)
def test_large_arrays_stream_along_any_axis(run, streaming, write, name):
    write()
    run(f"fit {name} y.npy --sample-axis 1 -d 8 -o m.ctrl")
    assert_the_clean_model("m.ctrl", y)


@pytest.mark.parametrize(
    ("write", "line", "message"),
    [
        (lambda: mat(x=TRACKS, s=y), "d.mat:x d.mat:s", "2 samples, and d.mat:s has 40 labels"),
        (lambda: mat(x=TRACKS, y=TRACKS), "d.mat", "vector of labels"),
        (lambda: mat_7_3(obj={"X": X.T, "c": y}), "d.mat", "obj.X, obj.c (sizes 16x40, 1x40)"),
        (lambda: np.savez("d.npz", a=X, b=y), "d.npz:a", "has no array named y"),
        (lambda: hdf5({}), "d.h5", "holds no arrays"),
    ],
)
def test_an_unclear_array_or_axis_is_refused_with_the_cause(run, write, line, message):
    write()
    assert message in refusal(run, f"fit {line} -o m.ctrl")


def store_sparse(group, matrix, attrs):
    group.update(data=matrix.data, indices=matrix.indices, indptr=matrix.indptr)
    group.attrs.update(attrs)


def anndata(layout="csr", codes=y):
    with h5py.File("d.h5ad", "w") as file:
        attrs = {"encoding-type": f"{layout}_matrix", "shape": X.shape}
        store_sparse(file.create_group("X"), sparse.coo_array(X).asformat(layout), attrs)
        file.update({"obsm/X_pca": X, "obs/kind/codes": codes, "obs/n/values": y})
        file.update({"obs/kind/categories": np.unique(NAMES).astype(object), "obs/n/mask": y < 0})
        file["obs/kind"].attrs["encoding-type"] = "categorical"
        file["obs/n"].attrs["encoding-type"] = "nullable-integer"


def ten_x(rows=X):
    with h5py.File("d.h5", "w") as file:
        store_sparse(file.create_group("matrix"), sparse.csc_array(rows.T), {})
        file["matrix/shape"] = rows.T.shape


@pytest.mark.parametrize(
    ("write", "arguments", "labels"),
    [
        (anndata, "d.h5ad d.h5ad:obs.kind", NAMES),
        (lambda: anndata("csc"), "d.h5ad:X d.h5ad:obs.n", y),
        (anndata, "d.h5ad:obsm/X_pca y.npy", y),
        (ten_x, "d.h5 y.npy --transpose", y),
    ],
)
def test_groups_that_stand_for_an_array(run, write, arguments, labels):
    write()
    assert run(f"fit {arguments} -d 8 -o m.ctrl").err == ""
    assert_the_clean_model("m.ctrl", labels)


def test_groups_with_a_missing_label_or_no_layout_are_refused(run):
    anndata(codes=np.where(np.arange(40) == 4, -1, y))
    assert "missing label in sample 5" in refusal(run, "fit d.h5ad d.h5ad:obs.kind -o m.ctrl")
    ten_x(X[:16])
    assert "CSR or CSC" in refusal(run, "fit d.h5 y.npy -o m.ctrl")


def hdf5_with_an_unknown_filter():
    with h5py.File("d.h5", "w") as file:
        options = {"chunks": X.shape, "compression": 32015, "allow_unknown_filter": True}
        file.create_dataset("X", X.shape, float, **options).id.write_direct_chunk((0, 0), b"zstd")


@pytest.mark.parametrize(
    ("write", "name", "message"),
    [
        (lambda: torch.save({"X": argparse.Namespace()}, "d.pt"), "d.pt", "argparse.Namespace"),
        (lambda: safetensors.save_file(FLOAT8, "d.safetensors"), "d.safetensors", "F8_E4M3"),
        (lambda: np.save("d.npy", np.zeros((2, 2), "M8[s]")), "d.npy", "datetime64"),
        (hdf5_with_an_unknown_filter, "d.h5", "cannot read d.h5"),
    ],
)
def test_an_unsupported_type_is_named_and_not_called_damage(run, write, name, message):
    write()
    error = refusal(run, f"fit {name} y.npy -o m.ctrl")
    assert message in error
    assert "damaged" not in error


def test_a_fit_without_labels_warns_of_labels_on_another_axis(run):
    mat(X=X.T, s=y)
    assert "--sample-axis" in run("fit d.mat -m CTRLSSP -o m.ctrl").err


def test_a_pickled_object_is_never_built(run):
    torch.save({"X": TENSORS["X"], "options": argparse.Namespace()}, "d.pt")
    assert "would run code" in refusal(run, "fit d.pt y.npy -o m.ctrl")


def test_matlab_strings_are_named(run):
    mat_7_3(X=X, y=y)
    with h5py.File("d.mat", "r+") as file:
        file["y"].attrs["MATLAB_object_decode"] = 3
    assert "cellstr()" in refusal(run, "fit d.mat -o m.ctrl")


@pytest.mark.parametrize("name", ["d.h5", "d.safetensors", "d.pt", "d.parquet", "d.csv.gz"])
@pytest.mark.parametrize("contents", [b"", b"1,2\n3,4\n" * 40])
def test_a_damaged_file_is_named(run, name, contents):
    Path(name).write_bytes(contents)
    assert name in refusal(run, f"fit {name} y.npy -o m.ctrl")


@pytest.mark.parametrize("name", ["d.h5", "d.safetensors", "d.parquet", "d.csv"])
def test_a_missing_library_names_the_extra(run, monkeypatch, name):
    Path(name).write_text("a,b\n1,2\n")
    for module in ("h5py", "safetensors", "pyarrow", "pyarrow.parquet", "duckdb"):
        monkeypatch.setitem(sys.modules, module, None)
    assert "'files' extra" in refusal(run, f"fit {name} y.npy -o m.ctrl")
