PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready
PEERS := .venv-torchax
RELEASE := d5d49fa
RELEASED := $(VENV)/release-$(RELEASE)
VLLM := .venv-vllm
VERSIONS_oldest := torch==2.11.0 jax==0.10.2 jaxlib==0.10.2 numpy==2.0.0
VERSIONS_newest := --upgrade torch jax jaxlib numpy

.PHONY: demo test test-matrix test-oldest test-newest test-vllm test-slow test-browser lint conformance fuzz bench support

demo: $(READY)
	$(BIN)/npujax demo

test: $(READY)
	$(BIN)/pytest -q -n 2 --dist worksteal

test-matrix: test-oldest test-newest

# pip finds the newest jax only with a recent Python, as in `make test-newest PYTHON=python3.13`.
test-oldest test-newest: test-%:
	test -d .venv-$* || $(PYTHON) -m venv .venv-$*
	.venv-$*/bin/pip install -q $(VERSIONS_$*) -e ".[dev]"
	.venv-$*/bin/pytest -q -n 2 --dist worksteal $(ARGS)

test-slow: $(READY)
	$(BIN)/pip install -q -e ".[models]"
	$(BIN)/pytest -q tests/slow

# It needs chromium on the PATH, and leaves its screenshots in build/screenshots.
test-browser: $(READY)
	$(BIN)/pip install -q -e ".[browser]"
	$(BIN)/pytest -q tests/browser

test-vllm: $(VLLM)/.ready
	$(VLLM)/bin/pytest -q -s --durations=0 tests/serving

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

conformance: $(READY)
	PYTHONPATH=tests $(BIN)/python -m conformance.sweep --jobs 2 $(ARGS)

fuzz: $(READY)
	PYTHONPATH=tests $(BIN)/python -m fuzz $(ARGS)

# PYTORCH and OP_PLUGIN are checkouts, each as FOLDER or FOLDER@COMMIT. tools/upstream_calls.py records CALLS.
support: $(READY)
	$(BIN)/python tools/refresh_support.py $(PYTORCH) $(OP_PLUGIN) $(CALLS)

bench: $(READY) $(PEERS)/.ready $(RELEASED)
	$(BIN)/pip install -q -e ".[bench]"
	$(BIN)/python -m benchmarks.first_run --release $(RELEASED)
	$(BIN)/python -m benchmarks --release $(RELEASED) --torchax-python $(PEERS)/bin/python $(ARGS)
	$(BIN)/python -m benchmarks.overheads
	$(BIN)/python -m benchmarks.sizing

$(READY): pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q torch==2.13.0 -e ".[dev]"
	touch $@

$(RELEASED): | $(READY)
	git archive --prefix $@/ $(RELEASE) npujax _npujax_boot.py _npujax_pytest.py | tar -x

# torchax's release does not import on torch 2.13.
$(PEERS)/.ready:
	$(PYTHON) -m venv $(PEERS)
	$(PEERS)/bin/pip install -q torch==2.11.0 torchax==0.0.13 jax flax transformers
	touch $@

# vllm-ascend's own requirements are the real torch_npu and triton-ascend, whose places npujax takes.
$(VLLM)/.ready: pyproject.toml
	$(PYTHON) -m venv $(VLLM)
	$(VLLM)/bin/pip install -q --no-deps vllm==0.23.0 vllm-ascend==0.23.0
	$(VLLM)/bin/python tools/vllm_requirements.py >$(VLLM)/requirements.txt
	$(VLLM)/bin/pip install -q -r $(VLLM)/requirements.txt transformers==5.5.4 scipy pandas msgpack pytest pytest-mock -e .
	touch $@
