PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-slow test-gpu gpu-report needs-gpu

demo: .venv/.plot
	$(BIN)/python examples/train_gpt.py

test: .venv/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder

test-slow: .venv/.test
	OMP_NUM_THREADS=1 $(BIN)/pytest -m slow -n 2

# A GPU machine may have no registry, so these install nothing: they use $(PYTHON) as it is.
test-gpu gpu-report: export PYTHONPATH := $(CURDIR)/src$(if $(PYTHONPATH),:$(PYTHONPATH))
test-gpu: WORKERS = $(shell $(PYTHON) -c "import xdist" 2>/dev/null && echo -n auto --maxprocesses 16)

test-gpu: needs-gpu
	OMP_NUM_THREADS=1 $(PYTHON) -m pytest -m "gpu and not slow" $(WORKERS) $(ARGS)
	$(PYTHON) -m pytest -m "gpu and slow" $(ARGS) || test $$? = 5  # ARGS may select none

gpu-report: needs-gpu
	$(PYTHON) tests/gpu_report.py $(ARGS)

needs-gpu:
	@$(PYTHON) -c "import sys, torch; torch.cuda.is_available() or sys.exit('This needs a GPU, and PyTorch finds none.')"

# The tests compare with timm's optimizers, which do not need the torchvision that timm asks for.
.venv/.test: AFTER_INSTALL = $(BIN)/pip install --quiet --no-deps timm==1.0.32

# One stamp for each extra, so that the demo does not wait for the test tools.
.venv/.%: pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet torch==2.13.0 --editable ".[$*]"
	$(AFTER_INSTALL)
	touch $@
