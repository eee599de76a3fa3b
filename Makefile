PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-slow

demo: .venv/.plot
	$(BIN)/python examples/train_gpt.py

test: .venv/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist loadfile

test-slow: .venv/.test
	$(BIN)/pytest -m slow

# The tests compare with timm's optimizers, which do not need the torchvision that timm asks for.
.venv/.test: AFTER_INSTALL = $(BIN)/pip install --quiet --no-deps timm==1.0.32

# One stamp for each extra, so that the demo does not wait for the test tools.
.venv/.%: pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet torch==2.13.0 --editable ".[$*]"
	$(AFTER_INSTALL)
	touch $@
