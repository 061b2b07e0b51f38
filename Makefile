# Each target sets up what it needs in $(VENV). Only gpu-check uses the Python that is on the PATH.
PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin

# Local builds compile CUDA for this machine's GPU alone, or for Hopper where there is none.
query = $(shell nvidia-smi --query-gpu=$(1) --format=csv,noheader 2>/dev/null | grep -m1 '^[0-9]' | $(2))
GPU := $(call query,compute_cap,tr -d .)
ASKED_ARCHITECTURES := $(CTRLFAST_CUDA_ARCHITECTURES)
export CTRLFAST_CUDA_ARCHITECTURES ?= $(or $(GPU),90)

# CUDA 13 is the only one whose nvcc is on PyPI. It needs driver 580, and compute capability 7.5.
NVCC := $(shell command -v "$${CUDACXX:-nvcc}")
CUDA_13 := $(shell [ 0$(call query,driver_version,cut -d. -f1) -ge 580 ] && [ 0$(GPU) -ge 75 ] && echo yes)
ifeq ($(NVCC)$(CTRLFAST_CUDA),)
  ifneq ($(CUDA_13),)
    export CTRLFAST_CUDA := FETCH
  else ifneq ($(GPU),)
    $(warning This GPU or its driver needs CUDA 12, and there is no nvcc: see docs/install.md)
  endif
endif
TOOLS := $(VENV)/.build-tools $(if $(filter FETCH fetch,$(CTRLFAST_CUDA)),$(VENV)/.nvcc)
CUPY := $(if $(GPU),$(if $(CUDA_13),cupy13,cupy12))

INSTALL := PATH="$(BIN):$$PATH" "$(BIN)/pip" install --quiet --no-build-isolation
SOURCES = $(shell find csrc tests -name '*.h' -o -name '*.cpp' -o -name '*.cu' -o -name '*.cuh')
comma := ,

.PHONY: demo test docs lint format bench wheel install-check port-check gpu-check dev clean

demo: $(TOOLS)
	$(INSTALL) -Cbuild-dir=build/demo -e ".[plot]"
	"$(BIN)/ctrlfast" demo

test: dev
	CTRLFAST_SHIM=build/dev OMP_NUM_THREADS=1 "$(BIN)/pytest" -q -n auto --maxprocesses 8 --dist worksteal $(ARGS)

# From nothing each time, since Sphinx warns only of the pages that it reads again.
docs: dev
	rm -rf build/docs docs/generated
	"$(BIN)/python" -m sphinx --quiet --fail-on-warning docs build/docs
	@echo "Open build/docs/index.html"

lint: $(VENV)/.dev-tools
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .
	"$(BIN)/mypy"
	PYTHONPATH=python "$(BIN)/lint-imports" --no-cache
	@"$(BIN)/clang-format" --dry-run --Werror $(SOURCES)

format: $(VENV)/.dev-tools
	"$(BIN)/ruff" format .
	@"$(BIN)/clang-format" -i $(SOURCES)

bench: dev
	"$(BIN)/python" -m bench.kernels $(ARGS)

# For every architecture, unless the environment names some.
wheel: $(VENV)/.build-tools
	"$(BIN)/pip" install --quiet auditwheel patchelf
	rm -rf build/wheel
	$(if $(ASKED_ARCHITECTURES),,unset CTRLFAST_CUDA_ARCHITECTURES;) \
		CTRLFAST_CUDA=$(or $(CTRLFAST_CUDA),$(if $(NVCC),ON,FETCH)) \
		"$(BIN)/pip" wheel --quiet --no-deps --wheel-dir build/wheel/plain .
	PATH="$(BIN):$$PATH" auditwheel repair --strip --wheel-dir build/wheel build/wheel/plain/*.whl
	bash tests/install_check.sh "$(BIN)/python" build/wheel/*.whl
	mkdir -p dist && cp -v build/wheel/*.whl dist

install-check: $(VENV)/.dev-tools
	bash tests/install_check.sh "$(BIN)/python"

port-check: $(VENV)/.dev-tools
	PATH="$(BIN):$$PATH" bash tests/port_check.sh $(PART)

gpu-check:
	bash tests/gpu_check.sh $(PART)

# An editable install, with the host shim of the CUDA kernels beside it.
dev: $(TOOLS) $(VENV)/.dev-tools
	$(INSTALL) -Cbuild-dir=build/dev -Ccmake.define.CTRLFAST_SHIM=ON -e ".[plot$(CUPY:%=$(comma)%)]"

$(VENV)/.build-tools: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	"$(BIN)/pip" install --quiet "pip>=23.1" scikit-build-core pybind11 cmake ninja
	touch $@

$(VENV)/.nvcc: $(VENV)/.build-tools
	"$(BIN)/pip" install --quiet "$$(grep -o 'cuda-toolkit[^"]*' pyproject.toml)"
	touch $@

$(VENV)/.dev-tools: $(VENV)/.build-tools requirements-dev.txt
	"$(BIN)/pip" install --quiet -r requirements-dev.txt
	touch $@

clean:
	rm -rf build dist docs/generated $(VENV)
