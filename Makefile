# The targets for Python set up what they need in $(VENV).
# To choose a torch: make test TORCH=torch==2.11.0
PYTHON ?= python3
TORCH ?= torch>=2.11
VENV ?= .venv
PYTEST_FLAGS ?= -n auto --maxprocesses 8

BIN := $(abspath $(VENV))/bin
PIP := $(BIN)/pip install --quiet --no-compile --disable-pip-version-check
export PATH := $(BIN):$(PATH)

NATIVE := $(shell find csrc tests examples -name '*.[ch]' -o -name '*.cu' -o -name '*.cuh' -o -name '*.cpp')
EXTRAS = $(BIN)/python -c 'import importlib.metadata as m; \
  print(*(r.split(";")[0] for r in m.requires("gpuloss") if "extra ==" in r), sep="\n")'

HAS_GPU = $(BIN)/python -c 'import sys, torch; sys.exit(not torch.cuda.is_available())'
TORCH_VERSION = $(BIN)/python -c 'import torch; print(torch.__version__.split("+")[0])'

SOURCES := $(VENV)/.torch $(filter csrc/%,$(NATIVE)) $(wildcard buildsys/*.*) setup.py pyproject.toml
# Builds for the GPUs at hand. Without one, it first runs its argument. A compiler from PyPI stays
# in $(VENV), since one in a new place would compile everything again.
BUILD_PACKAGE = @echo "Building gpuloss, which takes minutes the first time" && \
  { $(HAS_GPU) || $(1); } && \
  $(PIP) ninja $$($(BIN)/python -m buildsys.toolkit) && \
  $(PIP) --no-build-isolation --no-deps --editable . && touch $@

.PHONY: demo lib install wheel docs test lint lint-python lint-c format sanitize benchmark clean FORCE

demo: $(firstword $(wildcard $(VENV)/.built) $(VENV)/.built-to-run)
	$(BIN)/python -m gpuloss

lib install:
	@$(MAKE) --no-print-directory -f buildsys/library.mk $@

# auditwheel finds the oldest glibc that it runs on. torch's libraries are loaded before it.
wheel: export TORCH_CUDA_ARCH_LIST ?= $(shell sed -n 's/^DEFAULT_ARCHITECTURES = //p' buildsys/library.mk)+PTX
wheel: $(VENV)/.torch
	$(PIP) auditwheel patchelf
	rm -rf build/wheel build/lib.* && mkdir -p build/wheel
	printf '[egg_info]\ntag_build = +torch%s\n' "$$($(TORCH_VERSION))" > build/wheel/setup.cfg
	DIST_EXTRA_CONFIG=build/wheel/setup.cfg $(BIN)/pip wheel --no-deps --wheel-dir build/wheel .
	$(BIN)/auditwheel repair --exclude 'libtorch*' --exclude 'libc10*' --wheel-dir dist build/wheel/*.whl

docs: $(VENV)/.built $(VENV)/.extras
	$(BIN)/sphinx-build -W -q docs site

# The tests start many interpreters, which would each compile torch's source again.
test: export PYTHONDONTWRITEBYTECODE =
# Half the tests need a GPU, and skipping those one by one takes minutes.
test: lint
	$(BIN)/python -m pytest -q --dist loadgroup $(PYTEST_FLAGS) \
	  -m "not asserts$$($(HAS_GPU) || echo ' and not cuda')"
	$(BIN)/python -m pytest -q -m asserts tests/contract/test_bad_data.py

# The build has compiled the CUDA files, if there is an nvcc.
lint: $(VENV)/.built $(VENV)/.extras
	@$(MAKE) --no-print-directory -j$$(nproc) lint-python lint-c
	@echo clang-format && $(BIN)/clang-format --dry-run --Werror $(NATIVE)

lint-python:
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

lint-c:
	@$(MAKE) --no-print-directory -f buildsys/library.mk lint

format: $(VENV)/.extras
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(NATIVE)

# Without torch's allocator each tensor has its exact size, so that memcheck sees any overrun.
# With Hopper's product, synccheck's table of barriers overflows at its own choice of size.
sanitize: $(VENV)/.built $(VENV)/.extras
	for tool in memcheck racecheck initcheck synccheck; do \
	  SANITIZER=$$tool PYTORCH_NO_CUDA_MEMORY_CACHING=1 \
	  compute-sanitizer --tool $$tool --num-cuda-barriers 4096 --error-exitcode 1 \
	  $(BIN)/python tests/support/every_kernel.py || exit 1; done

benchmark: $(VENV)/.built $(VENV)/.extras
	$(BIN)/python -m benchmarks

clean:
	rm -rf $(VENV) build dist site *.egg-info gpuloss/*.so* gpuloss/*.json gpuloss/_build_record.py gpuloss/include

# Rewritten only when TORCH changes, which then rebuilds the rest.
$(VENV)/.torch: FORCE
	@test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	@test "$$(cat $@ 2>/dev/null)" = '$(TORCH)' || { echo 'Installing $(TORCH)' && \
	  $(PIP) '$(TORCH)' numpy ninja 'setuptools>=70.1' && echo '$(TORCH)' > $@; }

# Without the kernels, which could not run.
$(VENV)/.built-to-run: $(SOURCES)
	$(call BUILD_PACKAGE,export GPULOSS_HOST_ONLY=1)

# The tests at least compile them, for the architecture with the most code.
$(VENV)/.built: $(SOURCES)
	$(call BUILD_PACKAGE,export TORCH_CUDA_ARCH_LIST="$${TORCH_CUDA_ARCH_LIST:-9.0}")

# Read from the metadata, because installing ".[test]" would build the package again. The
# built-against torch is pinned, or torchvision would bring its own. torchaudio 2.11.1 accepts any
# supported torch, but needs a symbol from 2.13.
$(VENV)/.extras: pyproject.toml | $(VENV)/.built
	@$(EXTRAS) > $@.txt
	@$(BIN)/python -c 'import importlib.metadata as m; print("torch==" + m.version("torch"))' >> $@.txt
	@$(BIN)/python -c 'import torch; torch.__version__ < "2.13" and print("torchaudio==2.11.0")' >> $@.txt
	$(PIP) --requirement $@.txt
	@touch $@
