"""Pickles from earlier releases open whole, and compute what they did."""

import pickle
import pkgutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from sklearn.base import clone

import ctrlfast as cf
from ctrlfast._io.old_paths import OLD_PATHS
from saved_models.pickles import results, stream_results

STORED = Path(__file__).parents[1] / "saved_models"
FILES = sorted(STORED.glob("*/*.pickle"))


def assert_same(found, expected):
    assert expected
    for name, values in expected.items():
        if np.asarray(values).dtype.kind == "f":
            np.testing.assert_allclose(found[name], values, 1e-5, 1e-5, False, err_msg=name)
        else:
            assert np.array_equal(found[name], values), name


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("path", FILES, ids=lambda path: f"{path.parent.name}-{path.stem}")
def test_earlier_pickle_gives_its_earlier_results(path, tmp_path):
    case = pickle.loads(path.read_bytes())
    if b"torch" in case["pickle"]:
        pytest.importorskip("torch")
    thing, kind, data = pickle.loads(case["pickle"]), case["kind"], (case["X"], case["y"])
    copies = [thing, pickle.loads(pickle.dumps(thing))]
    if kind in ("estimator", "stream"):
        cf.save(thing, tmp_path / "model")
        copies.append(cf.load(tmp_path / "model", into=clone(thing)))
    for copy in copies:
        assert repr(copy)
        found = stream_results(copy, *data) if kind == "stream" else results(copy, *data, kind)
        assert_same(found, case["expected"])


@pytest.mark.parametrize("path", sorted(STORED.glob("*/public-names")), ids=lambda p: p.parent.name)
def test_every_public_name_is_found_by_its_earlier_path(path):
    pytest.importorskip("torch")
    pytest.importorskip("jax")
    for name, stored in pickle.loads(path.read_bytes()).items():
        assert pickle.loads(stored) is pkgutil.resolve_name(name), name


def test_every_old_path_leads_to_its_new_one():
    pytest.importorskip("torch")
    for old, new in OLD_PATHS.items():
        assert pkgutil.resolve_name(old) is pkgutil.resolve_name(new), old
    with pytest.raises(ModuleNotFoundError):
        __import__("ctrlfast._never_existed")


def test_pickles_open_in_a_process_that_has_not_imported_ctrlfast():
    pytest.importorskip("torch")
    script = """if True:
        import pickle, sys
        for path in sys.argv[1:]:
            pickle.loads(pickle.load(open(path, "rb"))["pickle"])
    """
    moved = STORED / "first-release-pickles" / "CTRLSG.pickle"
    subprocess.run([sys.executable, "-c", script, moved, *FILES], check=True)
