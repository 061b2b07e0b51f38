# Each target sets up what it needs in $(VENV). Only gpu-check uses the Python that is on the PATH.
PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin

# Local builds compile CUDA for this machine's GPU alone, or for Hopper where there is none.
GPU := $(shell nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null | grep -m1 '^[0-9]' | tr -d .)
export CTRLFAST_CUDA_ARCHITECTURES ?= $(or $(GPU),90)

INSTALL := PATH="$(BIN):$$PATH" "$(BIN)/pip" install --quiet --no-build-isolation
SOURCES = $(shell find csrc tests/shim -name '*.h' -o -name '*.cpp' -o -name '*.cu' -o -name '*.cuh')

.PHONY: demo test lint format bench install-check gpu-check dev clean

demo: $(VENV)/.build-tools
	$(INSTALL) -Cbuild-dir=build/demo -e ".[plot]"
	"$(BIN)/ctrlfast" demo

test: dev
	CTRLFAST_SHIM=build/dev OMP_NUM_THREADS=1 "$(BIN)/pytest" -q -n auto --maxprocesses 8 --dist worksteal $(ARGS)

lint: $(VENV)/.dev-tools
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .
	"$(BIN)/mypy"
	@"$(BIN)/clang-format" --dry-run --Werror $(SOURCES)

format: $(VENV)/.dev-tools
	"$(BIN)/ruff" format .
	@"$(BIN)/clang-format" -i $(SOURCES)

bench: dev
	"$(BIN)/python" -m bench.kernels $(ARGS)

install-check: $(VENV)/.dev-tools
	bash tests/install_check.sh "$(BIN)/python"

gpu-check:
	bash tests/gpu_check.sh $(PART)

# An editable install, with the host shim of the CUDA kernels beside it.
dev: $(VENV)/.dev-tools
	$(INSTALL) -Cbuild-dir=build/dev -Ccmake.define.CTRLFAST_SHIM=ON \
		-e ".[plot$(if $(GPU),$(comma)cupy)]"

comma := ,

$(VENV)/.build-tools: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	"$(BIN)/pip" install --quiet "pip>=23.1" scikit-build-core pybind11 cmake ninja
	touch $@

$(VENV)/.dev-tools: $(VENV)/.build-tools requirements-dev.txt
	"$(BIN)/pip" install --quiet -r requirements-dev.txt
	touch $@

clean:
	rm -rf build dist $(VENV)
