PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed
# Each worker starts pools of ranks of its own, so more than two seldom pay.
WORKERS ?= -n 2 --dist loadfile
CONDA ?= micromamba
MINDSPEED ?= .venv-mindspeed

.PHONY: install demo test test-sweep test-mindspeed test-slow lint docs bench gpu

install: $(INSTALLED)

# torch goes first and alone, so that nothing else pulls in another release of it.
$(INSTALLED): pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "The pinned packages need Python 3.11 or newer. Try: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)
	@echo "Installing the pinned packages into $(VENV). The first time takes a few minutes."
	$(BIN)/pip install --quiet -c constraints.txt torch==2.13.0
	DS_ACCELERATOR=cpu $(BIN)/pip install --quiet -c constraints.txt -e '.[dev]'
	touch $@

demo: install
	$(BIN)/planner explain smollm2-demo
	OMP_NUM_THREADS=$${OMP_NUM_THREADS:-1} $(BIN)/torchrun --standalone --nproc-per-node 2 examples/finetune.py

test: install
	$(BIN)/python -m pytest -q $(WORKERS) -m 'not slow and not sweep'

test-sweep: install
	$(BIN)/python -m pytest -q $(WORKERS) -m 'sweep and not slow'

test-slow: install
	$(BIN)/python -m pytest -q -m slow

# MindSpeed's Python, torch, transformers and Megatron. seqplan comes last and unpinned, as it does for a user.
$(MINDSPEED)/.installed: pyproject.toml constraints-mindspeed.txt
	rm -rf $(MINDSPEED)
	$(CONDA) create --yes --quiet --prefix $(abspath $(MINDSPEED)) --channel conda-forge python=3.10 pytorch-cpu=2.7.1 pip
	$(MINDSPEED)/bin/pip install --quiet -c constraints-mindspeed.txt transformers hypothesis pytest pytest-timeout
	$(MINDSPEED)/bin/pip install --quiet -c constraints-mindspeed.txt --no-deps megatron-core
	$(MINDSPEED)/bin/pip install --quiet -e .
	$(MINDSPEED)/bin/pip install --quiet --target $(MINDSPEED)/transformers-5.2 transformers==5.2.0 numpy==2.2.6
	touch $@

test-mindspeed: $(MINDSPEED)/.installed
	EXPECTED_VERSIONS='torch 2.7.1, transformers 4.57.1' $(MINDSPEED)/bin/python -m pytest -q @tests/mindspeed.txt
	$(MINDSPEED)/bin/python -m pytest -q -m sweep tests/runtime/adapters/megatron tests/examples/test_megatron_gpt.py \
		tests/runtime/attn/test_attention.py
	EXPECTED_VERSIONS='torch 2.7.1, transformers 5.2.0' PYTHONPATH=$(MINDSPEED)/transformers-5.2 \
		$(MINDSPEED)/bin/python -m pytest -q tests/runtime/test_versions.py

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

docs: install
	$(BIN)/python docs/write_api.py

bench: install
	DS_ACCELERATOR=cpu $(BIN)/pip install --quiet -c constraints.txt -e '.[bench]'
	OMP_NUM_THREADS=1 $(BIN)/torchrun --standalone --nproc-per-node 2 -m benchmarks.attention

# DEVICE=cpu tries it at a small size.
gpu: install
	$(BIN)/python -m benchmarks.gpu --device $(or $(DEVICE),cuda)
