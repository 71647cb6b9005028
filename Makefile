PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
MARKS ?= not release
PYTEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses auto --maxprocesses 4 --dist worksteal
INTERPRETABLE := $(wildcard tests/kernels/test_kernels*.py tests/runtime/test_dropin*.py tests/integrations/*_kernels.py) \
	$(wildcard tests/tuner/test_replay*.py)

.PHONY: tune test lint docs release-check sanitize

tune: $(VENV)/installed
	$(BIN)/tunedb tune --quick

test: $(VENV)/installed $(VENV)/vllm/installed
	$(PYTEST) -m "$(MARKS)"
	TRITON_INTERPRET=1 CUDA_VISIBLE_DEVICES= $(PYTEST) -m "interpretable and ($(MARKS))" $(INTERPRETABLE)

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache --no-logo
	$(BIN)/mypy

docs: $(VENV)/installed
	$(BIN)/sphinx-build --quiet --fail-on-warning docs build/site

release-check: $(VENV)/installed $(VENV)/vllm/installed
	tools/release_check.sh $(BIN)/python

# Needs an NVIDIA GPU. Without PyTorch's cache, each tensor is an allocation whose ends the checker knows.
sanitize: $(VENV)/installed
	PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --error-exitcode 1 --target-processes application-only \
		$(foreach name,multiply_ finish_shares widen_rows expand_ round_rows _pairs rows_in_ clear_ attend_ pack_mask merge_ list_ cut_ draw_ rotate_heads,--kernel-name kns=$(name)) \
		$(BIN)/python -m pytest --quiet tests/kernels/test_kernels*.py

$(VENV)/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --no-compile --constraint constraints.txt --editable ".[dev]"
# Only Helion's own autotuner needs its dependencies, and with scikit-learn present transformers imports slowly.
	$(BIN)/python -m pip install --quiet --no-compile --no-deps "helion==1.0.*"
	touch $@

# Apart from the rest, so that only tests/real_vllm.py finds it.
$(VENV)/vllm/installed: tests/vllm_on_cpu/requirements.txt | $(VENV)/installed
	rm -rf $(@D)
	$(BIN)/python -m pip install --quiet --no-compile --no-deps --target $(@D) --requirement $<
	touch $@
