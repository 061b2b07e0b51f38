import gzip
import struct

import numpy as np
import pytest

from ctrlfast._data.idx import read_idx
from ctrlfast.datasets import load_mnist, make_subspaces


def idx_bytes(array, code=0x08):
    return struct.pack(f">HBB{array.ndim}I", 0, code, array.ndim, *array.shape) + array.tobytes()


def test_classes_have_the_sizes_and_ranks_asked_for():
    X, y = make_subspaces([20, 30, 40], 15, [3, 4, 5], random_state=0)
    assert y.tolist() == [0] * 20 + [1] * 30 + [2] * 40
    assert [np.linalg.matrix_rank(X[y == j]) for j in range(3)] == [3, 4, 5]
    assert np.linalg.matrix_rank(X) == 12


def test_alpha_zero_shares_one_orthonormal_frame():
    X, y = make_subspaces(4000, 15, [3, 4, 5], alpha=0, random_state=0)
    assert np.linalg.matrix_rank(X) == 5
    assert np.linalg.eigvalsh(X[y == 2].T @ X[y == 2] / 4000)[-5:] == pytest.approx(1, abs=0.1)


def test_noise_has_total_variance_nu_and_changes_nothing_else():
    clean, _ = make_subspaces(300, 4000, [2, 3], random_state=1)
    noisy, _ = make_subspaces(300, 4000, [2, 3], noise=0.01, random_state=1)
    assert np.sum((noisy - clean) ** 2, axis=1) == pytest.approx(0.01, rel=0.15)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"dims": [9]}, "cannot exceed"),
        ({"dims": []}, "at least one class"),
        ({"dims": [1.5]}, "each of dims"),
        ({"n_per_class": [1, 2, 3]}, "one per class"),
        ({"n_per_class": 0}, "n_per_class"),
        ({"alpha": 2}, "alpha"),
        ({"noise": np.nan}, "noise"),
    ],
)
def test_bad_settings_are_named(change, message):
    with pytest.raises(ValueError, match=message):
        make_subspaces(**{"n_per_class": 5, "n_features": 8, "dims": [2, 2], **change})


def test_mnist_is_read_gzipped_or_not(tmp_path):
    images = np.random.default_rng(0).integers(0, 256, (3, 28, 28), dtype=np.uint8)
    (tmp_path / "t10k-images-idx3-ubyte.gz").write_bytes(gzip.compress(idx_bytes(images)))
    (tmp_path / "t10k-labels-idx1-ubyte").write_bytes(idx_bytes(np.uint8([7, 2, 1])))
    X, y = load_mnist(tmp_path, "test")
    assert (X.dtype, y.tolist()) == (np.float32, [7, 2, 1])
    np.testing.assert_allclose(X * 255, images.reshape(3, 784), rtol=1e-6, equal_nan=False)

    with pytest.raises(FileNotFoundError, match="train-images-idx3-ubyte"):
        load_mnist(tmp_path)
    with pytest.raises(ValueError, match="split"):
        load_mnist(tmp_path, "validation")
    (tmp_path / "t10k-labels-idx1-ubyte").write_bytes(idx_bytes(np.uint8([7, 2])))
    with pytest.raises(ValueError, match="one label each"):
        load_mnist(tmp_path, "test")


def test_idx_numbers_are_big_endian(tmp_path):
    (tmp_path / "a").write_bytes(idx_bytes(np.array([[1.5, -2]], ">f4"), code=0x0D))
    array = read_idx(tmp_path / "a")
    assert (array.dtype, array.tolist()) == (np.float32, [[1.5, -2]])


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("empty", b""),
        ("text", b"hello, world"),
        ("short", idx_bytes(np.zeros(9, np.uint8))[:-1]),
        ("plain.gz", idx_bytes(np.zeros(9, np.uint8))),
        ("cut.gz", gzip.compress(idx_bytes(np.zeros(9, np.uint8)), mtime=0)[:-9]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_damaged_idx_files_are_named(tmp_path, name, data):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(ValueError, match=name):
        read_idx(tmp_path / name)
