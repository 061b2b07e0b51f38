#!/usr/bin/env bash
# Checks ctrlfast on a CUDA device, with no network and the packages of the Python on the PATH:
# scikit-build-core, pybind11, CMake, pytest, CuPy, PyTorch and ctrlfast's own requirements.
#
#   tests/gpu_check.sh [PART ...]      by default all of PARTS, in order
#   tests/gpu_check.sh quick           the build, the check and the target table
#
# Every part first brings the build up to date, and is stopped after PART_SECONDS.
set -euo pipefail
cd "$(dirname "$0")/.."

PARTS=(build check tests graphs memcheck racecheck targets sweep losses exact tensor-cores tune)
PART_SECONDS=470
PYTHON=${PYTHON:-python3}
FOLDER=$PWD/build/gpu
export CTRLFAST_CUDA=${CTRLFAST_CUDA:-ON} CTRLFAST_CUDA_ARCHITECTURES=${CTRLFAST_CUDA_ARCHITECTURES:-90}
export PYTHONPATH=$FOLDER/site XLA_PYTHON_CLIENT_PREALLOCATE=false PYTHONUNBUFFERED=1
# The checks see the default settings, whatever `ctrlfast tune` has saved for this user.
export XDG_CACHE_HOME=$FOLDER/cache

KERNEL_TESTS=(tests/rates/cuda_kernels/test_cuda_{rates,stages,limits}.py)

limited() {
  local left=$((PART_SECONDS - SECONDS)) status=0
  timeout "$((left > 0 ? left : 1))" "$@" || status=$?
  if ((status == 124)); then echo "gpu-check: stopped after $PART_SECONDS seconds" >&2; fi
  return "$status"
}

build() {
  limited "$PYTHON" -m pip install --quiet --no-index --no-build-isolation --no-deps --upgrade \
    --config-settings "build-dir=$FOLDER/cmake" --target "$FOLDER/site" .
  echo "gpu-check: built after $SECONDS seconds"
}

# Device tests skip where there is no device, which must not pass for a check.
require_device() {
  "$PYTHON" - <<'PY'
import os
import sys

import ctrlfast

if not ctrlfast.__file__.startswith(os.environ["PYTHONPATH"]):
    sys.exit(f"gpu-check: {ctrlfast.__file__} hides the build; use a Python without ctrlfast")
if not ctrlfast.info()["cuda_available"]:
    sys.exit("gpu-check: the build succeeded, but there is no usable CUDA device")
import cupy

print("gpu-check: on", cupy.cuda.runtime.getDeviceProperties(0)["name"].decode())
PY
}

# Without CuPy's pool, every array is an allocation of its own, whose bounds the tool knows.
sanitize() {
  limited compute-sanitizer --tool "$1" --error-exitcode 1 "$PYTHON" -c \
    'import sys, cupy, pytest; cupy.cuda.set_allocator(None); sys.exit(pytest.main(sys.argv[1:]))' \
    -q -m gpu "${KERNEL_TESTS[@]}" "${@:2}"
}

kernels() { limited "$PYTHON" -m bench.kernels --device cuda "$@"; }

run_part() {
  local status=0
  case $1 in
    quick)
      run_part check || status=$?
      kernels --part targets --quick && return "$status"
      ;;
    check) limited "$PYTHON" -m ctrlfast check --timeout 60 ;;
    tests) limited "$PYTHON" -m pytest -q -m gpu -k "not graph and not tensor_cores" ;;
    graphs) limited "$PYTHON" -m pytest -q -m gpu -k graph ;;
    memcheck) sanitize memcheck ;;
    racecheck) sanitize racecheck -k "not float64 and not lengths and not two_to_the_31" ;;
    targets | sweep) kernels --part "$1" ;;
    losses | exact) limited "$PYTHON" -m "bench.$1" --device cuda ;;
    tensor-cores)
      limited "$PYTHON" -m pytest -q -m gpu tests/rates/cuda_kernels/test_cuda_tensor_cores.py &&
        CTRLFAST_TENSOR_CORES=1 kernels --part targets --quick
      ;;
    tune)
      local -x XDG_CACHE_HOME=$FOLDER/tuned
      limited "$PYTHON" -m ctrlfast tune && kernels --part targets --quick
      ;;
  esac
}

if (($# == 0)); then set -- "${PARTS[@]}"; fi
for part in "$@"; do
  if [[ " quick ${PARTS[*]} " != *" $part "* ]]; then
    echo "gpu-check: no part named '$part'; choose from: quick ${PARTS[*]}" >&2
    exit 2
  fi
done

failed=()
for part in "$@"; do
  echo "gpu-check: $part"
  SECONDS=0
  build
  if [[ $part == build ]]; then continue; fi
  require_device
  run_part "$part" || failed+=("$part")
done
if ((${#failed[@]})); then
  echo "gpu-check: failed: ${failed[*]}" >&2
  exit 1
fi
