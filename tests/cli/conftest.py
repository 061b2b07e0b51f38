import shlex
import sys

import numpy as np
import pytest
from command_line import X, y

from ctrlfast._cli import main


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


@pytest.fixture
def streaming(monkeypatch):
    """Every file counts as large, and takes several slabs and batches."""
    monkeypatch.setattr("ctrlfast._cli.formats._STREAM_BYTES", 0)
    monkeypatch.setattr("ctrlfast._cli.formats.parquet._BATCH_ENTRIES", 64)
    monkeypatch.setattr("ctrlfast._data.stored._SLAB_ENTRIES", 1)
    monkeypatch.setattr("ctrlfast._data.stored._MIN_SLAB_ROWS", 15)
