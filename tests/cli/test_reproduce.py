import urllib.error

import numpy as np
import pytest
import sklearn.datasets

from ctrlfast._cli import _build_parser, experiments
from ctrlfast._cli.reproduce import FIGURES, run
from test_datasets import idx_bytes

pytest.importorskip("matplotlib")


def reproduce(*words):
    run(_build_parser().parse_args(["reproduce", *map(str, words)]))


def table(path):
    header, _, *lines = (
        [cell.strip() for cell in line.strip("|").split("|")]
        for line in path.read_text().splitlines()[2:]
    )
    return [dict(zip(header, line, strict=True)) for line in lines]


def stripes(n):
    """Images of three classes, each bright in its own band."""
    labels = np.arange(n, dtype=np.uint8) % 3
    bands = np.arange(16) // 5 == labels[:, None]
    return (np.random.default_rng(n).integers(100, 256, (n, 16)) * bands).astype(np.uint8), labels


@pytest.fixture(autouse=True)
def openml(monkeypatch):
    """No test reaches the network: the download fails unless a test supplies its result."""
    results = []

    def fetch(name, **options):
        assert (name, options["version"]) == ("mnist_784", 1)
        if not results:
            raise urllib.error.URLError("offline")
        return results[0]

    monkeypatch.setattr(sklearn.datasets, "fetch_openml", fetch)
    return results


@pytest.fixture
def mnist(tmp_path):
    for prefix, (X, y) in {"train": stripes(90), "t10k": stripes(30)}.items():
        (tmp_path / f"{prefix}-images-idx3-ubyte").write_bytes(idx_bytes(X.reshape(-1, 4, 4)))
        (tmp_path / f"{prefix}-labels-idx1-ubyte").write_bytes(idx_bytes(y))
    return tmp_path


def test_figure_1_is_written_and_printed(tmp_path, capsys):
    reproduce(1, "--solver", "exact", "--out", tmp_path / "new")
    [row] = table(tmp_path / "new" / "figure-1.md")
    assert float(row["Q"]) == 3.962
    assert float(row["held-out cosine"]) < 1e-9
    assert (tmp_path / "new" / "figure-1.png").read_bytes().startswith(b"\x89PNG")
    assert "3.962" in capsys.readouterr().out


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("number", "lines"), [(2, 1), (6, 1), (7, 5), (8, 5), (9, 4), (10, 5)])
def test_the_exact_solver_succeeds_below_the_highest_noise(number, lines):
    rows, pictures = FIGURES[number][1](experiments.Experiments("exact"))
    assert len(rows) == lines == len(pictures[""]().axes) // (3 if number in (6, 7, 8) else 4)
    for row in rows:
        if row.get("noise") != "1":
            assert row["edge"] > 10
            assert row.get("held-out cosine", 0) < 0.03
            assert row.get("least ratio", 1) == pytest.approx(1, abs=1e-6)


def test_figures_4_and_5_share_one_network_fit(mnist):
    pytest.importorskip("torch")
    reproduce(4, 5, "--mnist", mnist, "--epochs", 3, "--decoder-steps", 2, "--out", mnist)
    assert [row["steps"] for row in table(mnist / "figure-4.md")] == ["1 to 1", "2 to 2", "3 to 3"]
    assert float(table(mnist / "figure-5.md")[0]["accuracy"]) == 1
    assert (mnist / "figure-5-decoded.png").exists()


def test_mnist_comes_from_openml_without_a_folder(tmp_path, openml, monkeypatch):
    X, y = stripes(120)
    openml.append((X.astype(float), y.astype(str).astype(object)))
    monkeypatch.setattr(experiments, "_MNIST_TRAINING_ROWS", 90)
    (X_train, _), (X_test, y_test) = experiments.Experiments().mnist
    assert (len(X_train), y_test.tolist()) == (90, y[90:].tolist())
    np.testing.assert_allclose(X_test, X[90:] / 255, rtol=1e-6, equal_nan=False)
    reproduce(3, "--solver", "exact", "--out", tmp_path)
    assert float(table(tmp_path / "figure-3.md")[0]["accuracy"]) == 1


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("1 3", "cannot download MNIST.*--mnist"),
        ("1 3 --mnist absent", "absent holds neither"),
        ("1 5 --solver exact", "no exact solver"),
        ("1 --solver exact --epochs 3", "belong to --solver gdmax"),
    ],
)
def test_problems_are_reported_before_any_output(tmp_path, words, message):
    with pytest.raises((ValueError, OSError), match=message):
        reproduce(*words.split(), "--out", tmp_path / "out")
    assert not (tmp_path / "out").exists()
