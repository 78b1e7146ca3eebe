PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed
# Each worker starts pools of ranks of its own, so more than two seldom pay.
WORKERS ?= -n 2 --dist loadfile
# CI sets this to `not slow`, so that one run does the work of `make test` and `make test-sweep`.
MARKS ?= not slow and not sweep
CONDA ?= micromamba
MINDSPEED ?= .venv-mindspeed
# Older releases of transformers, each with the packages that a framework pins beside it. See tests/lanes.
LANES ?= 5.6 5.16 5.19

# Without their bytecode on disk, each process would compile the lanes' packages and the tests again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install demo test test-sweep test-mindspeed test-lanes test-slow frameworks lint docs bench gpu

install: $(INSTALLED)

# torch goes first and alone, so that nothing else pulls in another release of it.
$(INSTALLED): pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "The pinned packages need Python 3.11 or newer. Try: make PYTHON=python3.11")'
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	@echo "Installing the pinned packages into $(VENV). The first time takes a few minutes."
	$(BIN)/pip install --quiet -c constraints.txt torch==2.13.0
	DS_ACCELERATOR=cpu $(BIN)/pip install --quiet -c constraints.txt -e '.[dev]'
	touch $@

demo: install
	$(BIN)/planner explain smollm2-demo
	OMP_NUM_THREADS=$${OMP_NUM_THREADS:-1} $(BIN)/torchrun --standalone --nproc-per-node 2 examples/finetune.py

test: install
	$(BIN)/python -m pytest -q $(WORKERS) -m '$(MARKS)'

test-sweep: install
	$(BIN)/python -m pytest -q $(WORKERS) -m 'sweep and not slow'

test-slow: install frameworks
	$(BIN)/python -m pytest -q -m slow
	$(MAKE) --keep-going $(addprefix sweep-models-,4.57 5.2 $(LANES) newest)

# MindSpeed's Python, torch, transformers and Megatron. seqplan comes last and unpinned, as it does for a user.
$(MINDSPEED)/.installed: pyproject.toml constraints-mindspeed.txt
	rm -rf $(MINDSPEED)
	$(CONDA) create --yes --quiet --prefix $(abspath $(MINDSPEED)) --channel conda-forge python=3.10 pytorch-cpu=2.7.1 pip
	$(MINDSPEED)/bin/pip install --quiet -c constraints-mindspeed.txt transformers accelerate peft hypothesis pytest pytest-timeout
	$(MINDSPEED)/bin/pip install --quiet -c constraints-mindspeed.txt --no-deps megatron-core
	$(MINDSPEED)/bin/pip install --quiet -e .
	touch $@

# A lane's packages go in front of those of an environment.
lane = $(if $(filter 4.57 5.2,$1),$(MINDSPEED),$(VENV))
lane_python = $(if $(filter 4.57,$1),MINDSPEED_PATCHES=1,PYTHONPATH=$(call lane,$1)/lanes/$1) LANE=$1 $(call lane,$1)/bin/python
LANE_TESTS := -m pytest -q -p no:huggingface_hub @tests/lanes/tests.txt

.PRECIOUS: $(VENV)/lanes/% $(MINDSPEED)/lanes/%
$(VENV)/lanes/%: tests/lanes/%.txt | $(INSTALLED)
	rm -rf $@ && $(BIN)/pip install --quiet --no-deps --no-compile --target $@ -r $<

$(MINDSPEED)/lanes/%: tests/lanes/%.txt $(MINDSPEED)/.installed
	rm -rf $@ && $(MINDSPEED)/bin/pip install --quiet --no-deps --no-compile --target $@ -r $<

test-mindspeed: $(MINDSPEED)/lanes/5.2
	$(call lane_python,4.57) -m pytest -q @tests/lanes/mindspeed-tests.txt
	$(call lane_python,4.57) $(LANE_TESTS) tests/runtime/adapters/megatron tests/examples/test_megatron_gpt.py \
		tests/runtime/attn/test_attention.py
	$(call lane_python,5.2) $(LANE_TESTS)

test-lanes: $(addprefix test-lane-,$(LANES))

# Under transformers 5, TRL 0.24 cannot import its DPOTrainer.
test-lane-%: $(VENV)/lanes/%
	$(call lane_python,$*) $(LANE_TESTS) @tests/lanes/trl-tests.txt $(if $(filter 5.6,$*),-k 'not dpo')

sweep-models-%: install $(MINDSPEED)/lanes/5.2 $(addprefix $(VENV)/lanes/,$(LANES))
	OMP_NUM_THREADS=1 $(call lane_python,$*) -m torch.distributed.run --standalone --nproc-per-node 2 -m benchmarks.model_sweep

frameworks: $(foreach name,ms-swift llamafactory axolotl,.venv-$(name)/.framework)

.venv-%/.framework: tests/frameworks/%.txt
	$(PYTHON) -m venv --clear $(@D)
	$(@D)/bin/pip install --quiet --no-deps torch==2.13.0 -r $<
	@# LLaMA-Factory imports torchaudio, which works without its compiled parts. Those need a CUDA build of torch.
	rm -f $(@D)/lib/python*/site-packages/torchaudio/lib/*.so
	touch $@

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
