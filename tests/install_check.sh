#!/usr/bin/env bash
# Builds an sdist, and a wheel from that with no CUDA, then uses the wheel as a new user would:
# in a fresh environment outside the checkout, with no extras. The argument is a Python with `build`.
set -euo pipefail
python=$1
folder=$(mktemp -d)
trap 'rm -rf "$folder"' EXIT

CTRLFAST_CUDA=OFF "$python" -m build --outdir "$folder/dist" . >"$folder/build.log" 2>&1 ||
  { cat "$folder/build.log"; exit 1; }
cd "$folder"
"$python" -m venv fresh
fresh/bin/pip install --quiet dist/*.whl
fresh/bin/ctrlfast demo

fresh/bin/python - <<'PYTHON'
from importlib import import_module
from importlib.resources import files

import numpy as np

import ctrlfast as cf
from ctrlfast import *

assert not cf.info()["cuda_built"]
assert all((files(cf) / name).is_file() for name in ("py.typed", "_native.pyi"))

features = [
    ("torch", lambda: import_module("ctrlfast.torch")),
    ("torch", lambda: cf.CTRLSG()),
    ("torch", lambda: cf.CTRL()),
    ("jax", lambda: import_module("ctrlfast.jax")),
    ("plot", lambda: cf.plots.history({"Q": np.ones(2)})),
    ("cvxpy", lambda: cf.compression.GroupCoder(1.0, solver="cvxpy").denoise(np.eye(2))),
]
for extra, use in features:
    try:
        use()
    except ImportError as error:
        assert f"'{extra}' extra" in str(error), error
    else:
        raise AssertionError(f"a feature of the {extra} extra ran without it")
print("The wheel works in a fresh environment.")
PYTHON
