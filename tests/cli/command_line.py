"""Running the `ctrlfast` command as a user does, on a small set of labelled rows."""

from pathlib import Path

import numpy as np

import ctrlfast as cf

X, y = cf.datasets.make_subspaces(20, 16, [2, 3], alpha=0.5, random_state=0)
NAMES = np.array(["cat", "émeu"])[y]


def folder_contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def assert_the_clean_model(path, labels, tolerance=1e-9):
    model, expected = cf.load(path), cf.CTRLMSP(8).fit(X, y).transform(X)
    vars(model).pop("feature_names_in_", None)
    codes = model.transform(X)
    assert abs(codes @ codes.T - expected @ expected.T).max() < tolerance
    assert model.predict(X).dtype.kind == labels.dtype.kind
    assert model.predict(X).tolist() == labels.tolist()


def refusal(run, line):
    """The one line with which a command fails. It must leave every file as it was."""
    before = folder_contents()
    *warnings, error = run(line, status=1).err.splitlines()
    assert all(warning.startswith("ctrlfast: warning: ") for warning in warnings)
    assert error.startswith("ctrlfast: error: ")
    assert folder_contents() == before
    return error
