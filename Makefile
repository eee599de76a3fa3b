PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-slow test-gpu gpu-report needs-gpu test-wine test-arm

demo: .venv/.demo
	$(BIN)/python examples/demo.py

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

# Other machines' builds, which are kept in $(SCRATCH). docs/platforms.md says what they need.
SCRATCH ?= .scratch
OTHER := $(abspath $(SCRATCH))

test-wine: $(OTHER)/wine/.installed
	tests/platforms/wine.sh $(OTHER)/wine -m fusestep check
	tests/platforms/wine.sh $(OTHER)/wine -m pytest $(or $(ARGS),tests/host tests/cli \
	    tests/runtime tests/checkpoints tests/rules tests/backends/test_cpu_backend.py \
	    'tests/test_docs.py::test_examples_run[README]')

test-arm: $(OTHER)/arm/.installed
	tests/platforms/arm.sh $(OTHER)/arm -m fusestep check

$(OTHER)/wine/.installed: CONDA_PLATFORM = win-64
$(OTHER)/wine/.installed: WHEELS = x86_64-pc-windows-msvc
# A later typer imports pydantic, which does not load under Wine 8.
$(OTHER)/wine/.installed: EXTRAS = typer==0.20.0 hypothesis pytest \
    came-pytorch prodigyopt pytorch-optimizer schedulefree
$(OTHER)/arm/.installed: CONDA_PLATFORM = linux-aarch64
$(OTHER)/arm/.installed: WHEELS = aarch64-manylinux_2_28

$(OTHER)/%/.installed: INSTALL = $(OTHER)/tools/bin/uv pip install --quiet --target $(@D)/packages \
    --python-platform $(WHEELS) --python-version 3.12 --only-binary :all:
$(OTHER)/%/.installed: pyproject.toml Makefile | $(OTHER)/tools/bin/uv
	test -d $(@D)/python || micromamba create --quiet --yes --prefix $(@D)/python \
	    --platform $(CONDA_PLATFORM) --channel conda-forge python=3.12
	$(INSTALL) --requirements pyproject.toml torch==2.13.0 $(EXTRAS)
	touch $@

$(OTHER)/tools/bin/uv:
	$(PYTHON) -m venv $(OTHER)/tools
	$(OTHER)/tools/bin/pip install --quiet uv

# The tests compare with timm's optimizers, which do not need the torchvision that timm asks for.
.venv/.test: AFTER_INSTALL = $(BIN)/pip install --quiet --no-deps timm==1.0.32

# One stamp for each extra, so that the demo does not wait for the test tools.
.venv/.%: pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet torch==2.13.0 --editable ".[$*]"
	$(AFTER_INSTALL)
	touch $@
