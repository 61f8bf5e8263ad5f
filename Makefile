PYTHON ?= python3
DEMO_STORIES ?= 20000
DEMO_LENGTH ?= --minutes 1.5
# The pinned versions. For the newest in range: make VERSIONS= TORCH=torch
VERSIONS ?= constraints.txt
TORCH ?= torch==2.16.0
TORCH_RANGE := torch>=2.16,<3
# Non-empty if the machine has an AMD GPU. To skip the ROCm build: make AMD_CARD=
AMD_CARD ?= $(wildcard /dev/kfd)$(shell command -v rocminfo || command -v rocm-smi)
# One or more package indexes, tried in order. Each torch release is built for two ROCm versions.
ROCM_INDEX ?= https://download.pytorch.org/whl/rocm10.0 https://download.pytorch.org/whl/rocm7.14
CPU_INDEX := https://download.pytorch.org/whl/cpu
BIN := .venv/bin
PIP_INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check
PINS := $(if $(VERSIONS),-c $(VERSIONS))
WHEELS_ONLY := $(if $(VERSIONS),--only-binary :all:)
WARN_UNPINNED := echo "The versions in $(VERSIONS) cannot be installed here. Trying the newest in range."
PREPARE := $(BIN)/python data/data_preprocessing.py --out data/demo-tokens
CHECK_PYTHON_VERSION := -c 'import sys; sys.exit(sys.version_info < (3, 15))'
CHECK_GPU := $(BIN)/python -c 'import torch; torch.ones(8, 8, device="cuda").square().sum().item()'

.PHONY: demo test lint constraints

# The demo has its own directories, so it never replaces data/raw or data/tokens.
demo: .venv/installed
	@trap 'exit 130' INT; \
	if $(BIN)/python data/data_download.py --limit $(DEMO_STORIES) --out data/demo-stories; then \
	  $(PREPARE) --input data/demo-stories || $(PREPARE) --input data/demo-stories --vocab-size 2048; \
	else \
	  echo "TinyStories could not be downloaded, so this demo uses synthetic stories."; \
	  $(BIN)/python data/data_sample.py --out data/demo-sample && \
	  $(PREPARE) --input data/demo-sample --vocab-size 768; \
	fi
	$(BIN)/python train.py --preset auto $(DEMO_LENGTH) --data data/demo-tokens --out checkpoints/demo --overwrite
	$(BIN)/python generate.py --checkpoint checkpoints/demo --num-samples 3

test: .venv/installed-dev
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses auto --maxprocesses 4 --dist worksteal

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy *.py data evaluation model training benchmarks $(wildcard examples/*.py)

# Upgrades constraints.txt to the newest versions in range, for every platform. Requires uv.
# torch and its GPU libraries are omitted, because they depend on the machine's build.
UPGRADE ?= --upgrade
constraints:
	uv pip compile requirements-dev.txt --output-file constraints.txt $(UPGRADE) --quiet \
	  --universal --python-version 3.15 --no-annotate --custom-compile-command "make constraints"
	grep -vE '^(torch=|triton|nvidia-|cuda-|setuptools=)' constraints.txt > constraints.new
	mv constraints.new constraints.txt

# A working venv is kept, with any torch in it. A broken one, or one with an old Python, is recreated.
# On Linux the default torch depends on gigabytes of CUDA libraries, so without an NVIDIA GPU another
# build is installed first: the ROCm build if it exists and runs on this GPU, otherwise the CPU build.
# If $(TORCH) has no wheel, as for a later Python, the newest version in range is installed.
.venv/installed: requirements.txt $(VERSIONS)
	@if ! { $(BIN)/python $(CHECK_PYTHON_VERSION) && $(BIN)/python -m pip --version; } >/dev/null 2>&1; then \
	  $(PYTHON) $(CHECK_PYTHON_VERSION) || { \
	    echo "error: MicroLM needs Python 3.15 or newer, which $(PYTHON) is not. Install one, then run: make PYTHON=python3.15" >&2; exit 1; }; \
	  $(PYTHON) -m venv --clear .venv >/dev/null || { rm -rf .venv; \
	    echo "error: $(PYTHON) cannot create a venv. On Debian or Ubuntu, run: sudo apt install python3-venv" >&2; exit 1; }; \
	fi
	@echo "Installing the requirements into .venv. The first time takes a few minutes."
	@trap 'exit 130' INT; \
	if $(BIN)/python -m pip show torch >/dev/null 2>&1; then exit 0; fi; \
	if [ "$$(uname)" != Linux ] || nvidia-smi >/dev/null 2>&1; then \
	  $(PIP_INSTALL) --no-deps '$(TORCH)'; exit 0; \
	fi; \
	if [ -n "$(AMD_CARD)" ]; then \
	  echo "Found an AMD GPU: trying torch's ROCm build. For the smaller CPU build: make AMD_CARD="; \
	  for index in $(ROCM_INDEX); do \
	    $(PIP_INSTALL) --index-url $$index '$(TORCH_RANGE)' 2>/dev/null || continue; \
	    $(CHECK_GPU) >/dev/null 2>&1 && exit 0; \
	    $(BIN)/python -m pip uninstall --quiet --yes torch; break; \
	  done; \
	  echo "No ROCm build of torch works here, so the CPU build is installed. See docs/troubleshooting.md."; \
	fi; \
	$(PIP_INSTALL) --no-deps --retries 0 --extra-index-url $(CPU_INDEX) '$(TORCH)' || \
	$(PIP_INSTALL) --no-deps --retries 0 --index-url $(CPU_INDEX) '$(TORCH_RANGE)' || true
	@$(PIP_INSTALL) -r requirements.txt $(WHEELS_ONLY) $(PINS) || { $(WARN_UNPINNED); $(PIP_INSTALL) -r requirements.txt; }
	@touch $@

# Some of lm-eval's dependencies are pure Python with no wheel, so source distributions are allowed.
.venv/installed-dev: .venv/installed requirements-dev.txt
	@echo "Installing the development requirements into .venv."
	@$(PIP_INSTALL) -r requirements-dev.txt $(PINS) || { $(WARN_UNPINNED); $(PIP_INSTALL) -r requirements-dev.txt; }
	@touch $@
