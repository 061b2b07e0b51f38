#!/usr/bin/env bash
# Uses a wheel as a new user would: in a fresh environment outside the checkout, with no extras and
# no compiler.
#
#   tests/install_check.sh PYTHON [WHEEL]
#
# WHEEL must hold the CUDA kernels. Without it, PYTHON's `build` makes an sdist, and from that a
# wheel with no CUDA.
set -euo pipefail
python=$1
folder=$(mktemp -d)
trap 'rm -rf "$folder"' EXIT

if [[ $# == 2 ]]; then
  install -D -t "$folder/dist" "$2"
  export EXPECT_CUDA=1
else
  CTRLFAST_CUDA=OFF "$python" -m build --outdir "$folder/dist" . >"$folder/build.log" 2>&1 ||
    { cat "$folder/build.log"; exit 1; }
fi
cd "$folder"
"$python" -m venv fresh
fresh/bin/pip install --quiet --only-binary :all: dist/*.whl
# joblib counts cores with `cat`. Nothing else of the system's stays on the PATH.
ln -s "$(command -v cat)" fresh/bin
PATH=$folder/fresh/bin ctrlfast check
PATH=$folder/fresh/bin ctrlfast demo

fresh/bin/python - <<'PYTHON'
import ctypes
import os
from importlib import import_module
from importlib.resources import files

import numpy as np

import ctrlfast as cf
from ctrlfast import *

assert cf.info()["cuda_built"] == ("EXPECT_CUDA" in os.environ)
assert hasattr(ctypes.CDLL(cf._native.__file__), "ctrlfast_rates_cpu"), "no XLA handlers"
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
