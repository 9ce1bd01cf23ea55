PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet

.PHONY: demo test test-fast lint test-huge test-ecosystem bench sweep table check-release

demo: $(VENV)/.package
	$(BIN)/xframe-ckpt inspect examples/tiny-llama
	$(BIN)/xframe-ckpt convert examples/tiny-llama build/demo/llama.pdparams --overwrite
	$(BIN)/xframe-ckpt convert build/demo/llama.pdparams build/demo/llama.safetensors --overwrite
	$(BIN)/xframe-ckpt compare examples/tiny-llama build/demo/llama.safetensors

test: $(VENV)/.development
	$(BIN)/python -m pytest -q -n 2

test-fast: $(VENV)/.development
	HF_HUB_OFFLINE=1 $(BIN)/python -m pytest -q -m 'not (slow or hub or huge or ecosystem)'

lint: $(VENV)/.development
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test-huge: $(VENV)/.development
	$(BIN)/python -m pytest -q -m huge

test-ecosystem: $(VENV)/.development .venv-paddlenlp/.ready .venv-paddleformers/.ready .venv-quantizers/.ready .venv-trainers/.ready .venv-suites/.ready
	$(BIN)/python -m pytest -q -m ecosystem

bench: $(VENV)/.development .venv-quantizers/.ready .venv-trainers/.ready
	$(BIN)/python benchmarks/run.py $(BENCH)
	$(BIN)/python benchmarks/many_tensors.py
	$(BIN)/python benchmarks/training.py
	-$(PIP) --no-deps --upgrade --target .venv-zipnn zipnn==0.5.4
	$(BIN)/python benchmarks/diffs.py
	$(BIN)/python benchmarks/remote.py

sweep: $(VENV)/.development
	HF_HUB_OFFLINE=1 $(BIN)/python tools/sweep.py

table: $(VENV)/.development
	HF_HUB_OFFLINE=1 $(BIN)/python tools/make_table.py

check-release: $(VENV)/.development
	$(PIP) build
	$(BIN)/python tools/check_release.py

$(VENV)/.package: pyproject.toml setup.py xframe_ckpt/base/_kernels.c
	$(PYTHON) -m venv $(VENV)
	$(PIP) --editable .
	touch $@

$(VENV)/.development: $(VENV)/.package requirements-dev.txt
	$(PIP) --requirement requirements-dev.txt
	$(PIP) --no-deps timm==1.0.32  # its torchvision would replace the CPU build of torch
	touch $@

# Only the packages themselves, to be put on the path: their dependencies would replace torch and transformers.
.venv-quantizers/.ready .venv-trainers/.ready: .venv-%/.ready: tests/ecosystem/%.txt $(VENV)/.development
	$(PIP) --no-deps --upgrade --target .venv-$* --requirement $<
	touch $@

# No wheel has PaddleOCR's models or RT-DETR under the names that training saves. One source archive of PaddleX does.
.venv-suites/.ready: tests/ecosystem/suites.txt $(VENV)/.development
	$(PIP) --no-deps --upgrade --target .venv-suites --requirement $<
	$(BIN)/python -m pip download --quiet --no-deps --no-binary paddlex --dest .venv-suites paddlex==3.4.3
	tar -xf .venv-suites/paddlex-3.4.3.tar.gz -C .venv-suites paddlex-3.4.3/paddlex
	touch $@

.venv-%/.ready: tests/ecosystem/%.txt
	$(PYTHON) -m venv .venv-$*
	.venv-$*/bin/python -m pip install --quiet --requirement $<
	touch $@
