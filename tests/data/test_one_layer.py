"""Only the input layer knows the libraries that hold users' rows."""

import ast
import subprocess
import sys
from pathlib import Path

import ctrlfast

PACKAGE = Path(ctrlfast.__file__).parent
LIBRARIES = {"pandas", "polars", "pyarrow", "narwhals", "h5py", "zarr", "dask.dataframe"}
# What code asks an object for, to guess that it is a frame or a lazy array.
TELLTALES = {"iloc", "columns", "to_numpy", "compute", "to_dask_array", "__dask_graph__"}


def knowledge(node):
    if isinstance(node, ast.Import):
        return {alias.name.split(".")[0] for alias in node.names} & LIBRARIES
    if isinstance(node, ast.ImportFrom):
        return {(node.module or "").split(".")[0]} & LIBRARIES
    if isinstance(node, ast.Call) and ast.unparse(node.func) in ("hasattr", "getattr"):
        return {getattr(node.args[1], "value", None)} & TELLTALES
    return {node.value} & LIBRARIES if isinstance(node, ast.Constant) else set()


def test_no_other_file_tells_frames_or_stores_apart():
    knowing = {
        path.relative_to(PACKAGE).parts[0]
        for path in PACKAGE.rglob("*.py")
        if any(map(knowledge, ast.walk(ast.parse(path.read_text("utf-8")))))
    }
    assert knowing == {"_data", "_cli"}


def test_plain_arrays_and_their_files_need_none_of_them(tmp_path):
    # scikit-learn imports narwhals itself from 1.9 on, so only ctrlfast is denied it.
    program = f"""
import sys
for name in {sorted(LIBRARIES - {"narwhals"} | {"duckdb", "safetensors", "ml_dtypes"})}:
    sys.modules[name] = None
import numpy as np, ctrlfast as cf, ctrlfast._data.kinds
from ctrlfast._cli import main
ctrlfast._data.kinds._wrapped = None
X, y = cf.datasets.make_subspaces(20, 8, [2, 2], random_state=0)
np.savez("d.npz", X=X, y=y)
np.savetxt("y.txt", y)
sys.exit(main("fit d.npz y.txt -o m".split()) or main("transform m d.npz -o Z.mat".split()))
"""
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)
    assert (tmp_path / "Z.mat").exists()
