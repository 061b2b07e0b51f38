#!/usr/bin/env bash
# Builds and tests ctrlfast with the tools that CI lacks, on x86-64 Linux. `make port-check` runs it.
#
#   tests/port_check.sh [PART ...]      by default all of PARTS
#
# It needs micromamba, and Debian's cmake, clang, qemu-user and g++-aarch64-linux-gnu or their like.
set -euo pipefail
cd "$(dirname "$0")/.."

PARTS=(nvcc-12 clang neon fetch oldest newest)
CUDA_12=${CUDA_12:-12.0}
FOLDER=$PWD/build/port
KERNEL_TESTS=(tests/rates/test_{cpu_kernels,rate_values,rate_precision}.py)
export OMP_NUM_THREADS=1

need() {
  for program; do
    command -v "$program" >/dev/null || { echo "port-check: install $program first" >&2; exit 1; }
  done
}

# An environment from conda-forge, made once.
conda() {
  need micromamba
  [[ -d $1/conda-meta ]] || micromamba create --quiet --yes --channel conda-forge --prefix "$@"
}

# Puts the package in the part's own folder, and first on Python's path. Arguments go to CMake.
build() {
  cmake -S . -B "$here/build" -G Ninja -DCMAKE_BUILD_TYPE=Release -DCTRLFAST_WERROR=ON \
    -DCTRLFAST_CUDA=OFF -DPython_EXECUTABLE="$python" \
    -Dpybind11_DIR="$(python -m pybind11 --cmakedir)" "$@" >/dev/null
  cmake --build "$here/build" --parallel "$(nproc)" -- --quiet
  rm -rf "$here/site"
  mkdir "$here/site"
  cp -r python/ctrlfast "$here/site"
  cmake --install "$here/build" --prefix "$here/site" >/dev/null
  export PYTHONPATH=$here/site CTRLFAST_SHIM=$here/build
}

# A Python with no ctrlfast of its own, which an editable install would put before PYTHONPATH.
environment() {
  [[ -d $here/venv ]] || python -m venv "$here/venv"
  python=$here/venv/bin/python
  "$python" -m pip install --quiet "$@"
}

floor() { sed -n "s/^$1 = \[\"$1>=\([0-9.]*\).*/\1/p" pyproject.toml; }

nvcc-12() {
  conda "$FOLDER/cuda-$CUDA_12" "cuda-nvcc=$CUDA_12" "cuda-version=$CUDA_12"
  environment numpy scipy scikit-learn tqdm
  here=$here/$CUDA_12
  build -DCTRLFAST_CUDA=ON -DCTRLFAST_CUDA_ARCHITECTURES="${PORT_ARCHITECTURES:-75;90}" \
    -DCMAKE_CUDA_COMPILER="$FOLDER/cuda-$CUDA_12/bin/nvcc" -DCMAKE_CUDA_HOST_COMPILER=g++
  "$python" -c 'import ctrlfast; assert ctrlfast.info()["cuda_built"]'
  "$python" -m ctrlfast check
}

clang() {
  need clang++
  environment numpy scipy scikit-learn tqdm pytest
  build -DCMAKE_CXX_COMPILER=clang++
  "$python" -m ctrlfast check
  "$python" -m pytest -q "${KERNEL_TESTS[@]}" -k "not shim and not cuda and not reference"
}

neon() {
  need aarch64-linux-gnu-g++ qemu-aarch64
  local arm=$here/arm
  conda "$arm" --platform linux-aarch64 python=3.11
  python -m pip install --quiet --upgrade --target "$arm/lib/python3.11/site-packages" \
    --python-version 3.11 --platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64 \
    --only-binary :all: numpy scipy scikit-learn tqdm pytest
  # The script is its own sys.executable, so that subprocesses are emulated too.
  python=$arm/bin/emulated
  printf '#!/bin/sh\nexec qemu-aarch64 -L /usr/aarch64-linux-gnu -0 "$0" "%s" "$@"\n' \
    "$arm/bin/python3.11" >"$python"
  chmod +x "$python"
  build -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 \
    -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++ -DCMAKE_CROSSCOMPILING_EMULATOR=env
  "$python" -c 'import ctrlfast; assert ctrlfast.info()["cpu_isa"] == "neon"'
  "$python" -m ctrlfast check
  "$python" -m pytest -q "${KERNEL_TESTS[@]}" -k "not shim and not cuda and not reference"
}

# `CTRLFAST_CUDA=FETCH pip install .` with the CMake $1, and with the sources, the environment and
# the fetched compiler all in the folder $2. Unless $3 is "whole", every source but one is emptied:
# what depends on CMake and on the path is configuring, compiling at all, and linking.
install_with() {
  local folder=$here/$2
  echo "port-check: $("$1" --version | head -1), in $folder"
  rm -rf "$folder"
  mkdir -p "$folder"/{source,tmp}
  cp -r CMakeLists.txt LICENSE README.md cmake csrc pyproject.toml python "$folder/source"
  rm -f "$folder"/source/python/ctrlfast/*.so
  [[ ${3:-} == whole ]] ||
    find "$folder/source/csrc" \( -name '*.cpp' -o -name '*.cu' \) ! -name device.cu -exec truncate -s 0 {} +
  TMPDIR=$folder/tmp CMAKE_EXECUTABLE=$1 CTRLFAST_CUDA=FETCH CTRLFAST_CUDA_ARCHITECTURES=90 \
    "$python" -m pip install --quiet --no-deps --target "$folder/site" "$folder/source"
  # The static runtime is linked in if none of its functions is left undefined.
  nm -D --undefined-only "$folder"/site/ctrlfast/_native*.so >"$folder/undefined"
  grep -q . "$folder/undefined"
  if grep ' _*cuda[A-Z]' "$folder/undefined"; then return 1; fi
}

fetch() {
  need /usr/bin/cmake nm
  environment numpy scipy scikit-learn tqdm
  local version
  version=$(sed -n 's/^cmake_minimum_required(VERSION \([0-9]*\.[0-9]*\).*/\1/p' CMakeLists.txt)
  "$python" -m pip install --quiet --upgrade --target "$here/cmake" "cmake==$version.0"
  install_with "$here/cmake/cmake/data/bin/cmake" plain
  install_with "$here/cmake/cmake/data/bin/cmake" "with a space"
  install_with /usr/bin/cmake plain
  install_with /usr/bin/cmake "with a space" whole
  export PYTHONPATH="$here/with a space/site"
  "$python" -c 'import ctrlfast; assert ctrlfast.info()["cuda_built"]'
  "$python" -m ctrlfast check
}

# conda-forge has a CPU build of PyTorch, where PyPI's would bring gigabytes of CUDA.
oldest() {
  conda "$here/conda" python=3.11 pip "pytorch-cpu=$(floor torch).0"
  python=$here/conda/bin/python
  "$python" -m pip install --quiet "jax==$(floor jax).0" "jaxlib==$(floor jax).0" \
    scikit-learn tqdm matplotlib pandas flatbuffers pytest pytest-xdist
  build -DCTRLFAST_SHIM=ON
  "$python" -m ctrlfast check
  "$python" -m pytest -q -n auto tests/{rates/pytorch,rates/xla,networks}
}

# The newest release of every dependency and build tool, on a Python new enough for all of them.
newest() {
  conda "$here/conda" "python=${PORT_PYTHON:-3.14}" pip
  python=$here/conda/bin/python
  sed 's/==.*//' requirements-dev.txt >"$here/requirements.txt"
  CTRLFAST_CUDA=OFF "$python" -m pip install --quiet --upgrade --upgrade-strategy eager \
    -Cbuild-dir="$here/build" -Ccmake.define.CTRLFAST_SHIM=ON -r "$here/requirements.txt" \
    ".[torch,jax,dask,plot,cvxpy,files,pipeline]"
  "$python" -m pip list | grep -iE '^(numpy|scipy|scikit-learn|torch|jax|pandas|pyarrow) '
  "$python" -m ctrlfast check
  CTRLFAST_SHIM=$here/build "$python" -m pytest -q ${PORT_TESTS:--n auto}
}

failed=()
for part in "${@:-${PARTS[@]}}"; do
  [[ " ${PARTS[*]} " == *" $part "* ]] || { echo "port-check: the parts are ${PARTS[*]}" >&2; exit 2; }
  echo "port-check: $part"
  here=$FOLDER/$part
  mkdir -p "$here"
  # In the background, because `set -e` does not hold on the left of ||.
  "$part" &
  wait $! || failed+=("$part")
done
[[ ${#failed[@]} == 0 ]] || { echo "port-check: failed: ${failed[*]}" >&2; exit 1; }
echo "port-check: passed"
